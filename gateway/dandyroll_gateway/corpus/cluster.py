"""A run on Ray Data. Its tasks read the inputs and examine the same batches as a run on one machine would."""

import logging
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.data.context import ShuffleStrategy

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution.groups import Position, is_stray, members_of
from dandyroll_gateway.corpus.run import CorpusRun, Output, examine_in_worker, start_worker

_BLOCK_BYTES = 2**21
"""A block is the work of one task. Ray's usual 128 MB would leave a cluster idle, and lose minutes with a worker."""

_SORTED_BLOCK_BYTES = 2**26
"""Sorting costs the square of the number of blocks."""


def run_on_ray(job: CorpusRun, address: str, after: Position) -> Iterator[Output]:
    """Examine all that comes after a position. Ray runs a lost task again, and gives each output once, in order."""
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.target_max_block_size = _SORTED_BLOCK_BYTES if job.has_groups else _BLOCK_BYTES
        context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
        for row in _outputs(job, after).iter_rows():
            yield pickle.loads(row["output"])
    except (ray.exceptions.RayError, ConnectionError, ValueError) as error:
        cause = getattr(error, "cause", None) or error.__cause__ or error
        raise DetectionError(f"Ray: {str(cause).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def _outputs(job: CorpusRun, after: Position) -> Any:
    folder, first = Path.cwd(), 0 if job.has_groups else after.input
    numbers = ray.data.from_items([{"number": number} for number in range(first, len(job.inputs))])

    def enter() -> None:
        """Make relative paths mean on each node what they mean here."""
        if folder.is_dir():
            os.chdir(folder)

    def read_batches(block: Any) -> Iterator[dict[str, Any]]:
        enter()
        return _blocks(job.batches(job.rows(block["number"].tolist()), after))

    def read_members(item: dict[str, Any]) -> Iterator[dict[str, Any]]:
        enter()
        for position, row in members_of(job.rows([int(item["number"])]), job.group_by):
            yield {"name": position.group, "stray": is_stray(position, row), "member": pickle.dumps((position, row))}

    def gather(block: Any) -> Iterator[dict[str, Any]]:
        ordered = sorted(map(pickle.loads, block["member"]), key=lambda member: member[0])
        return _blocks(job.batches(ordered, after, strays))

    def examine(block: Any) -> dict[str, Any]:
        enter()
        start_worker(job)
        return {"output": [pickle.dumps(examine_in_worker(pickle.loads(batch))) for batch in block["batch"]]}

    if job.has_groups:
        members = numbers.flat_map(read_members).materialize()
        strays = members.sum("stray") or 0
        by_name = members.sort("name").materialize()  # sorting cuts between names only, so a block has whole groups
        by_name.context.target_max_block_size = _BLOCK_BYTES
        waiting = by_name.map_batches(gather, batch_size=None, num_cpus=0.5)
    else:
        waiting = numbers.map_batches(read_batches, batch_size=None, num_cpus=0.5)
    # The steps ask for different resources, or Ray would fuse them and leave one large file to one core.
    return waiting.map_batches(examine, batch_size=None, num_cpus=1)


def _blocks(batches: Iterable[object]) -> Iterator[dict[str, Any]]:
    return ({"batch": [pickle.dumps(batch)]} for batch in batches)
