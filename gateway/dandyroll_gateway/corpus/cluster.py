"""A run on Ray Data. Its tasks read the inputs and examine the same batches as a run on one machine would."""

import logging
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.data.context import ShuffleStrategy

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.attribution.groups import is_stray
from dandyroll_gateway.corpus.run import Batch, Job, Output, Position, Worker, batches, group_batches, worker_for

_BLOCK_BYTES = 2**21
"""A block is the work of one task. Ray's usual 128 MB would leave a cluster idle, and lose minutes with a worker."""

_SORTED_BLOCK_BYTES = 2**26
"""Sorting costs the square of the number of blocks."""

_workers: dict[str, Worker] = {}


def run_on_ray(job: Job, address: str, after: Position) -> Iterator[Output]:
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


def _outputs(job: Job, after: Position) -> Any:
    folder, first = Path.cwd(), 0 if job.has_groups else after[1]
    numbers = ray.data.from_items([{"number": number} for number in range(first, len(job.inputs))])

    def enter() -> None:
        """Relative paths mean on each node what they mean here."""
        if folder.is_dir():
            os.chdir(folder)

    def read_batches(block: Any) -> Iterator[dict[str, Any]]:
        enter()
        rows = (each for each in job.rows(block["number"].tolist()) if each[0] > after)
        return (_column("batch", [batch]) for batch in batches(job, rows))

    def read_members(item: dict[str, Any]) -> Iterator[dict[str, Any]]:
        enter()
        for position, row in job.members([int(item["number"])]):
            yield {"name": position[0], "stray": is_stray(position[0], row), "member": pickle.dumps((position, row))}

    def examine(block: Any) -> dict[str, Any]:
        enter()
        return _column("output", [_worker(job).examine(pickle.loads(batch)) for batch in block["batch"]])

    if not job.has_groups:
        waiting = numbers.map_batches(read_batches, batch_size=None, num_cpus=0.5)
    else:
        members = numbers.flat_map(read_members).materialize()
        strays = members.sum("stray") or 0

        def gather(block: Any) -> Iterator[dict[str, Any]]:
            ordered = sorted(map(pickle.loads, block["member"]), key=lambda member: member[0])
            return (_column("batch", [batch]) for batch in group_batches(job, ordered, strays, after))

        # Sorting cuts between names only, so each block holds whole groups.
        by_name = members.sort("name").materialize()
        by_name.context.target_max_block_size = _BLOCK_BYTES
        waiting = by_name.map_batches(gather, batch_size=None, num_cpus=0.5)
    # The steps ask for different resources, or Ray would fuse them and leave one large file to one core.
    return waiting.map_batches(examine, batch_size=None, num_cpus=1)


def _worker(job: Job) -> Worker:
    """The one worker of this process. A nested function would get a copy of `_workers` with each task."""
    if (run := ray.get_runtime_context().get_job_id()) not in _workers:
        _workers[run] = worker_for(job)
    return _workers[run]


def _column(name: str, values: list[Batch] | list[Output]) -> dict[str, Any]:
    return {name: list(map(pickle.dumps, values))}
