"""The workers' Prometheus metrics as those of one gateway."""

from collections.abc import Iterable

from prometheus_client import Metric

_SUMMED_GAUGES = ("dandyroll_backend_in_flight",)
"""The other gauges describe something that the workers share, so the worst reading stands."""


def merged(reports: Iterable[list[Metric]], *, gauges: bool) -> list[Metric]:
    families: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in (family for report in reports for family in report if gauges or family.type != "gauge"):
        families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        summed = family.type != "gauge" or family.name in _SUMMED_GAUGES
        for sample in family.samples:
            labels = tuple((name, value) for name, value in sample.labels.items() if not name.startswith("otel_scope"))
            key = family.name, sample.name, labels
            values[key] = values.get(key, 0) + sample.value if summed else max(values.get(key, 0), sample.value)
    for (family_name, name, labels), value in values.items():
        families[family_name].add_sample(name, dict(labels), value)
    return list(families.values())
