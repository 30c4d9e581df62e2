"""The backends' own counts of generated tokens, which show requests that went round the gateway.

These are readings of a metric, and no evidence: they are not sealed, and they expire by themselves. Each day has a
hash `dandyroll:backend-tokens:DAY`, with the first and the last reading of each hour for each engine.
"""

import time
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

from dandyroll_gateway.ledger.records.record import stored_backend
from dandyroll_gateway.ledger.storage.connection import Client

KEPT_DAYS = 100


class Count(NamedTuple):
    """What a backend generated between two readings, and how much of that was for probes."""

    first: float
    last: float
    generated: int
    probes: int


def queue_reading(pipeline: Any, backend: str, generated: int, started: float | None, probes: int, now: float) -> None:
    """Add the commands that store one reading of a backend's counter to a pipeline, which may be asynchronous.

    `started` is when the engine started, if it says so, and tells apart the engines behind one address. `probes` are
    the tokens that this process's probes have asked for since its last reading.
    """
    key, place = _key(int(now // 86_400)), f"{int(now // 3600)} {started or '-'} {stored_backend(backend)}"
    pipeline.hsetnx(key, f"first {place}", f"{now:.3f} {generated}")
    pipeline.hset(key, f"last {place}", f"{now:.3f} {generated}")
    pipeline.hincrby(key, f"probes {place}", probes)
    pipeline.expire(key, KEPT_DAYS * 86_400)


def read_counts(client: Client, since: float, until: float) -> dict[str, Count]:
    """Return what each backend generated between its earliest and its latest reading in the range."""
    today, pipeline = int(time.time() // 86_400), client.pipeline(transaction=False)
    for day in range(max(int(since // 86_400), today - KEPT_DAYS), int(min(until / 86_400, today)) + 1):
        pipeline.hgetall(_key(day))
    engines: dict[str, dict[str, list[tuple[float, int]]]] = defaultdict(lambda: defaultdict(list))
    probes = Counter[str]()
    for field, value in (item for day in pipeline.execute() for item in day.items()):
        kind, hour, started, backend = field.decode().split(" ", 3)
        if kind == "probes":
            probes[backend] += int(value) * (since < 3600 * (int(hour) + 1) and 3600 * int(hour) < until)
        elif since <= (moment := float(value.split()[0])) < until:
            engines[backend][started].append((moment, int(value.split()[1])))

    counts = {}
    for backend, own in sorted(engines.items()):
        steps = [later[1] - earlier[1] for readings in own.values() for earlier, later in pairwise(sorted(readings))]
        moments = [moment for readings in own.values() for moment, _ in readings]
        first, last = min(moments), max(moments)
        # One fall is a restart. Several mean engines that share an address and cannot be told apart.
        if first < last and not ("-" in own and sum(step < 0 for step in steps) > 1):
            counts[backend] = Count(first, last, sum(step for step in steps if step > 0), probes[backend])
    return counts


def _key(day: int) -> str:
    return f"dandyroll:backend-tokens:{day}"
