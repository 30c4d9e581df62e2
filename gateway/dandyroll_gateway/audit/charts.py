"""The report's charts, as SVG. Each is small enough for a phone, and none holds a label that a client chose."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dandyroll_engine.summary import CHECKPOINTS
from dandyroll_gateway.audit.inference import GOAL
from dandyroll_gateway.audit.report import Curve, Figures, Report, utc

STATUS_COLOURS = {
    "marked": "#1b7f5c",
    "weak": "#e9b949",
    "missing": "#c9302c",
    "bypassed": "#7a5ea8",
    "off": "#9aa3ad",
    "unchecked": "#4597c2",
}
CANDIDATE_COLOURS = ("#12518f", "#d9730d", "#8b5fbf")
ENTROPY_COLOURS = ("#e4e7eb", "#c9d3dc", "#a9d6e5", "#74b9d6", "#4597c2", "#2572a8", "#174f85", "#0c2f57")
_INK, _FAINT = "#3e4852", "#e4e7eb"

_TIME_FORMATS = {60: "%b %d\n%H:%M:%S", 86_400: "%b %d\n%H:%M", math.inf: "%b %d\n%Y"}
"""The format of a time label, for periods of under so many seconds."""

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dandyroll",
    "font.size": 9,
    "axes.edgecolor": "#9aa3ad",
    "axes.labelcolor": _INK,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _FAINT,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "ytick.left": False,
}
style = partial(matplotlib.rc_context, _STYLE)
"""Charts are made and drawn inside `with style()`."""


class Charts:
    """Each method returns a data URL. They draw on the same axes in turn, since making axes is half the cost."""

    def __init__(self, report: Report) -> None:
        self._report, self._axes = report, Figure(figsize=(4.2, 2.4)).add_axes((0.16, 0.24, 0.775, 0.68))

    def _finish(self) -> str:
        svg = io.BytesIO()
        self._axes.figure.canvas.print_figure(svg, format="svg", metadata={"Date": None, "Creator": None})
        for artist in (*self._axes.lines, *self._axes.collections):
            artist.remove()
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    def detection(self, curves: Sequence[Curve]) -> str:
        """Draw one test's curves: the forecast as lines, and what was observed as points with intervals."""
        axes = self._axes
        axes.axhline(GOAL, color=_INK, linewidth=0.7, linestyle=":")
        for index, (curve, colour, marker) in enumerate(zip(curves, CANDIDATE_COLOURS, "os^", strict=True)):
            places = np.arange(len(curve.points)) + 0.09 * (index - 1)
            figures = [(point.forecast, point.observed, point.low, point.high) for point in curve.points]
            forecast, observed, low, high = np.transpose(figures)
            axes.plot(places, forecast, color=colour, linewidth=1.4, marker="_", markersize=8)
            axes.vlines(places, low, high, color=colour, linewidth=1, alpha=0.55)
            axes.plot(places, observed, marker, color=colour, markersize=4.5, clip_on=False)
        counts = {point.scored_tokens: point.responses for point in curves[0].points}
        axes.set_xticks(range(len(CHECKPOINTS)), [f"{n}\n({_short(counts.get(n, 0))})" for n in CHECKPOINTS])
        axes.set(xlim=(-0.35, len(CHECKPOINTS) - 0.65), xlabel="scored tokens (answers that long)", ylabel="found")
        _percentages(axes)
        return self._finish()

    def statuses(self) -> str:
        edges, counts = _by_period(self._report, lambda figures: list(figures.statuses.values()))
        _stack(self._axes, edges, counts, list(STATUS_COLOURS.values()))
        _scale(self._axes, np.nansum(counts, axis=1).max(), _short, whole=True)
        return self._over_time(edges, "responses")

    def mean_entropy(self) -> str:
        edges, nats = _by_period(self._report, lambda figures: [self._report.entropy_of(figures).nats_per_token])
        middles = (edges[1:] + edges[:-1]) / 2
        self._axes.plot(middles, nats[:, 0], ".-", color=ENTROPY_COLOURS[5], linewidth=1.2, markersize=4)
        _scale(self._axes, np.nan_to_num(nats).max() or 1, "{:.3g}".format, whole=False)
        return self._over_time(edges, "nats per token")

    def distribution(self, unit: str) -> str:
        report = self._report
        edges, counts = _by_period(report, lambda figures: getattr(report.entropy_of(figures), f"{unit}_histogram"))
        _stack(self._axes, edges, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), ENTROPY_COLOURS)
        _percentages(self._axes)
        return self._over_time(edges, f"share of {unit}s")

    def _over_time(self, edges: Any, quantity: str) -> str:
        axes, ticks = self._axes, edges[:: math.ceil(len(edges) / 4)]
        shape = next(shape for limit, shape in _TIME_FORMATS.items() if self._report.period_seconds < limit)
        axes.set_xticks(ticks, [utc(tick).strftime(shape) for tick in ticks])
        times = [rotation.time.timestamp() for rotation in self._report.rotations]
        marks: Any = {"transform": axes.get_xaxis_transform(), "color": "black", "clip_on": False}
        axes.vlines(times, 0, 1.04, linewidth=1, linestyle="--", **marks)
        axes.plot(times, [1.06] * len(times), "v", markersize=5, **marks)
        axes.set(xlim=(edges[0], edges[-1]), xlabel="time (UTC)", ylabel=quantity)
        return self._finish()


def _by_period(report: Report, values_of: Callable[[Figures], Sequence[float | None]]) -> tuple[Any, Any]:
    """Return the periods' edges as Unix times, and a row of values for each, with NaN where there was no traffic."""
    start, step = report.periods[0].start.timestamp(), report.period_seconds
    places = [round((period.start.timestamp() - start) / step) for period in report.periods]
    values = np.full((places[-1] + 1, len(values_of(report.total))), np.nan)
    values[places] = np.array([values_of(period.figures) for period in report.periods], float)
    return start + step * np.arange(len(values) + 1), values


def _stack(axes: Axes, edges: Any, values: Any, colours: Sequence[str]) -> None:
    layers = np.nan_to_num(np.vstack((values, values[-1:]))).T
    axes.stackplot(edges, layers, colors=colours, step="post", linewidth=0)


def _scale(axes: Axes, highest: float, label: Callable[[float], str], whole: bool) -> None:
    axes.set_ylim(0, 1.08 * highest)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=whole, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: label(value))


def _percentages(axes: Axes) -> None:
    axes.set(ylim=(0, 1), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _short(count: float) -> str:
    if count >= 999_500:
        return f"{count / 1e6:.3g}M"
    return f"{count / 1e3:.3g}k" if count >= 10_000 else f"{count:,.0f}"
