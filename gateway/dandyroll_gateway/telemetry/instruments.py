"""Instruments that take their labels as a tuple of values."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from opentelemetry.metrics import CallbackT, Meter, Observation

Labels = tuple[str, ...]
Read = Callable[[], Mapping[Labels, float]]


class Instruments:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def counter(self, name: str, unit: str, about: str, *labels: str) -> Counter[Labels]:
        """A plain dictionary that the SDK reads when it collects, so that a request makes no SDK call."""
        counts: Counter[Labels] = Counter()
        self.total(name, unit, about, counts.copy, *labels)  # copied, as another thread collects
        return counts

    def total(self, name: str, unit: str, about: str, read: Read, *labels: str) -> None:
        self._meter.create_observable_counter(name, [_callback(read, labels)], unit, about)

    def gauge(self, name: str, unit: str, about: str, read: Read, *labels: str) -> None:
        self._meter.create_observable_gauge(name, [_callback(read, labels)], unit, about)

    def histogram(
        self, name: str, unit: str, about: str, bounds: Sequence[float], *labels: str
    ) -> Callable[[float, Labels], None]:
        """Labels at the end may be left out."""
        histogram = self._meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=bounds)
        attributes = cache(lambda key: dict(zip(labels, key, strict=False)))
        return lambda value, key: histogram.record(value, attributes(key))


def _callback(read: Read, labels: Labels) -> CallbackT:
    return lambda _: [Observation(value, dict(zip(labels, key, strict=True))) for key, value in read().items()]
