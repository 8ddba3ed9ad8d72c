"""Pictures of a report. Each title says that its figures were counted, or on which GPU they were timed."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, LogLocator

from tkernels.catalog.spec import BUDGETED
from tkernels.perf.folders import PICTURE_METADATA
from tkernels.perf.results import COMPILED, EAGER, OURS, Peaks, Report, Result, Run

Measure = Callable[[Result, Run], float | None]

COLOURS = {
    OURS: "#0072b2",
    f"{OURS} fused": "#56b4e9",
    f"{OURS} in place": "#003f63",
    EAGER: "#999999",
    COMPILED: "#e69f00",
    "torch op": "#555555",
    "Liger": "#d55e00",
    "Liger, scaled": "#f0a071",
    "torchvision": "#009e73",
    "TRL": "#007a59",
}
OTHER_BASELINE = "#cc79a7"
_PLAINER_NAMES = {
    ("linear_cross_entropy", "torch op"): "torch, chunked",
    ("cross_entropy", "Liger, scaled"): "Liger, scaled loss",
}
MARKERS = "os^DvP*X<>hp"
_REFERENCE_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1, "zorder": 0}
# Names from a file are text, even with a $ in them.
STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
# Of every picture that `draw` may write.
NAMES = ["headline", "traffic", "throughput", "speed-up", "wall-time", "memory", "budgets", "errors", "roofline"]


def draw(report: Report, folder: Path) -> list[Path]:
    bars, curves = functools.partial(_bars, report), functools.partial(_curves, report)
    with matplotlib.rc_context(STYLE):
        if report.peaks is None:
            figures = {"headline": _headline(report, panels)} if (panels := _panels(report)) else {}
            figures["traffic"] = _traffic(report)
        else:
            ceiling = report.peaks.copy_gigabytes_per_second
            figures = {
                "throughput": curves(
                    "throughput", "useful GB/s", Result.gigabytes_per_second, ceiling, "copy bandwidth"
                ),
                "speed-up": bars(
                    "speed-up",
                    "eager's time / time (higher is better; gamma: against eager's forward alone)",
                    Result.speedup,
                    "level with eager",
                ),
                "wall-time": bars(
                    "small calls",
                    "wall time, µs (lower is better)",
                    _wall_us,
                    size=0,
                ),
            }
            figures["memory"] = bars("peak memory", "bytes per element beyond the inputs (lower is better)", _peak)
            figures["roofline"] = _roofline(report, report.peaks)
        if budgeted := _with_budgets(report):
            figures["budgets"] = _budgets(report, budgeted)
        if compared := [result for result in budgeted if result.error_shape]:
            figures["errors"] = _errors(report, compared)
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png", dpi=100, metadata=PICTURE_METADATA)
    return [folder / f"{name}.png" for name in figures]


class Panel(NamedTuple):
    op: str
    case: str
    title: str
    unit: str
    measure: Measure


def _panels(report: Report) -> list[tuple[Panel, Result]]:
    """Those of the headline that the report has at a real shape. A title is formatted with the shape."""
    head = ("linear_cross_entropy", "Llama 3 8B")
    title = "Llama 3 8B's head and loss, {0} tokens"
    logits = "Cross entropy alone, {1} classes"
    panels = [
        Panel(*head, title, "peak GB beyond the inputs", lambda result, run: (run.peak_bytes or 0) / 1e9),
        Panel(*head, title, "GB moved", lambda result, run: (run.cost or 0) / 1e9),
        Panel("cross_entropy", "128256 classes", logits, "bytes moved per bfloat16 logit", _bytes_per_element),
        Panel("ssd_loss", "from boxes", "SSD300's matching and loss, {0} images", "launches", _launches),
    ]
    real = {(each[-1].op, each[-1].case): each[-1] for each in _measured(report).values() if each[-1].few_rows}
    return [(panel, real[panel[:2]]) for panel in panels if panel[:2] in real]


def _headline(report: Report, panels: list[tuple[Panel, Result]]) -> Figure:
    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(10, 0.5 + 2.5 * rows), layout="constrained")
    for index, (panel, result) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, 2, index, xlabel=panel.unit)
        _named_bars(axes, result, [run for run in _contenders(result) if _colour(run) != OTHER_BASELINE], panel.measure)
        axes.set_title(panel.title.format(*result.shape), fontsize=11, loc="left")
    figure.suptitle(f"{report.title}: forward plus backward, lower is better")
    return figure


def _traffic(report: Report) -> Figure:
    """A panel with its own scale for each workload that has a baseline, or for all if none has."""
    largest = [results[-1] for results in _measured(report).values()]
    shown = [result for result in largest if any(run.implementation != OURS for run in result.whole_runs)] or largest
    rows = -(-len(shown) // 3)
    figure = Figure(figsize=(13, 0.5 + 1.85 * rows), layout="constrained")
    for index, result in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, min(len(shown), 3), index, xticks=[])
        _named_bars(axes, result, _contenders(result), _bytes_per_element)
        axes.axvline(max(result.min_traffic.values()) / result.elements, **_REFERENCE_LINE | {"zorder": 2})
        axes.set_title(f"{result.op}\n{result.case}\n{result.dtype} {list(result.shape)}", fontsize=9, loc="left")
        axes.spines.bottom.set_visible(False)
    figure.suptitle(f"{report.title}: bytes moved per element, forward plus backward. The dashed line is the minimum")
    return figure


def _named_bars(axes: Axes, result: Result, runs: list[Run], measure: Measure) -> None:
    runs = sorted(runs, key=lambda run: not run.implementation.startswith(OURS))
    values = [measure(result, run) or 0 for run in runs]
    names = [_plain_name(result, run) for run in runs]
    bars = axes.barh(names, values, color=[_colour(run) for run in runs])
    axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)


def _plain_name(result: Result, run: Run) -> str:
    return _PLAINER_NAMES.get((result.op, run.label), run.label)


def _bytes_per_element(result: Result, run: Run) -> float | None:
    return run.counts.bytes / result.elements if run.counts else None


def _launches(result: Result, run: Run) -> float | None:
    return run.counts.launches if run.counts else None


def _wall_us(result: Result, run: Run) -> float | None:
    return run.wall_us.median if run.wall_us else None


def _peak(result: Result, run: Run) -> float | None:
    return run.peak_bytes and run.peak_bytes / result.elements


def _colour(run: Run) -> str:
    return COLOURS.get(run.label, OTHER_BASELINE)


def _is_budgeted(run: Run) -> bool:
    return run.implementation.startswith(BUDGETED)


def _contenders(result: Result) -> list[Run]:
    """Budgets have a plot of their own."""
    return [run for run in result.whole_runs if not _is_budgeted(run)]


def _measured(report: Report) -> dict[str, list[Result]]:
    workloads = {name: [r for r in results if r.whole_runs] for name, results in report.by_workload().items()}
    return {name: results for name, results in workloads.items() if results}


def _finished(figure: Figure, report: Report, title: str) -> Figure:
    figure.suptitle(f"{report.title}: {title}, forward plus backward")
    # Panels and bars repeat their labels.
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _bars(report: Report, title: str, unit: str, measure: Measure, one: str = "", size: int = -1) -> Figure:
    """A group of bars for each workload, at its size number `size`. `one` names a line at 1."""
    chosen = [results[size] for results in _measured(report).values()]
    figure = Figure(
        figsize=(9.5, 1.8 + 0.17 * sum(len(_contenders(result)) + 1 for result in chosen)), layout="constrained"
    )
    axes = figure.add_subplot(xlabel=unit)
    top = 0
    middles = []
    for result in chosen:
        group = [(run, value) for run in _contenders(result) if (value := measure(result, run)) is not None]
        for slot, (run, value) in enumerate(group):
            bar = axes.barh(top + slot, value, 1, color=_colour(run), label=run.label)
            axes.bar_label(bar, [f"{value:.3g}"], padding=3, fontsize=8)
        middles.append(top + (len(group) - 1) / 2)
        top += max(len(group), 2) + 1
    if one:
        axes.axvline(1, label=one, **_REFERENCE_LINE)
    axes.set_yticks(middles, [f"{result.workload}\n{list(result.shape)}" for result in chosen], fontsize=9)
    axes.set_ylim(top, -1.5)
    return _finished(figure, report, title)


def _curves(report: Report, title: str, unit: str, measure: Measure, limit: float, limit_name: str) -> Figure:
    """A panel for each workload, against its size. One size alone makes no curve, unless no workload has more."""
    measured = _measured(report)
    workloads = {name: results for name, results in measured.items() if len(results) > 1} or measured
    columns = min(len(workloads), 3) or 1
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 9.5), 1 + 2.6 * rows), layout="constrained")
    for index, (workload, results) in enumerate(workloads.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, xscale="log", xlabel="elements", ylabel=unit)
        for label, sample in {run.label: run for result in results for run in _contenders(result)}.items():
            points = [(r.elements, measure(r, run)) for r in results for run in r.whole_runs if run.label == label]
            axes.plot(*zip(*points, strict=True), "o-", markersize=4, color=_colour(sample), label=label)
        axes.axhline(limit, label=limit_name, **_REFERENCE_LINE)
        axes.set_ylim(bottom=0, top=1.1 * axes.get_ylim()[1])
        axes.set_title(workload, fontsize=10)
        _plain_ticks(axes.xaxis)
    return _finished(figure, report, title)


def _with_budgets(report: Report) -> list[Result]:
    """The sizes at which errors were measured too, or else the largest of each workload that was run within budgets."""
    found = [[r for r in results if any(map(_is_budgeted, r.whole_runs))] for results in report.by_workload().values()]
    compared = [result for results in found for result in results if result.error_shape]
    return compared or [results[-1] for results in found if results]


def _head_panels(results: list[Result], height: float) -> tuple[Figure, list[Axes]]:
    rows = -(-len(results) // 2)
    columns = min(len(results), 2)
    figure = Figure(figsize=(11, 1 + height * rows), layout="constrained")
    for index, result in enumerate(results, start=1):
        title = f"{result.op}: {result.case}\n{result.shape[0]} tokens, {result.dtype}"
        figure.add_subplot(rows, columns, index).set_title(title, fontsize=10, loc="left")
    return figure, figure.axes


def _budgets(report: Report, results: list[Result]) -> Figure:
    figure, panels = _head_panels(results, 3.1)
    is_timed = report.kind == "timed"
    for axes, result in zip(panels, results, strict=True):

        def point(run: Run, result: Result = result) -> tuple[float, float]:
            return (run.peak_bytes or 0) / 1e9, (run.cost or 0) / 1e3 if is_timed else result.matmuls(run) or 0

        ours = sorted((run for run in result.whole_runs if run.is_ours), key=point)
        axes.plot(*zip(*map(point, ours), strict=True), ".-", color=COLOURS[OURS], label="tkernels, by budget")
        # Budgets that lead to one plan share a point, which the default or the smallest of them names.
        names = {point(run): run.label if _is_budgeted(run) else "" for run in reversed(ours)}
        for place, name in names.items():
            style: dict[str, Any] = {"textcoords": "offset points", "fontsize": 8, "color": COLOURS[OURS]}
            axes.annotate(name.removeprefix(BUDGETED), place, (0, -9), rotation=90, ha="center", va="top", **style)
        for run in _contenders(result):
            shape: dict[str, Any] = {"marker": "o"} if run.is_ours else {"marker": "D", "fillstyle": "none", "mew": 2}
            label = "tkernels, default" if run.is_ours else _plain_name(result, run)
            axes.plot(*point(run), linestyle="", color=_colour(run), markersize=8, label=label, **shape)
        axes.set(xscale="log", xlabel="peak GB beyond the inputs", ylabel="device ms" if is_timed else "matmuls")
        axes.margins(0.08, 0.1)
        axes.set_ylim(0, 1.12 * max(point(run)[1] for run in result.whole_runs))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        _plain_ticks(axes.xaxis, "{x:g}")
    return _finished(figure, report, f"{'time' if is_timed else 'matmuls'} against memory")


def _errors(report: Report, results: list[Result]) -> Figure:
    figure, panels = _head_panels(results, 2.3)
    for axes, result in zip(panels, results, strict=True):
        runs = [(run, run.grad_errors) for run in _contenders(result) if run.grad_errors]
        for row, (run, kinds) in enumerate(runs):
            height = 0.8 / len(kinds)
            for slot, errors in enumerate(kinds.values()):
                worst, place = 100 * max(errors.values(), default=0), row - 0.4 + height * (slot + 0.5)
                bar = axes.barh(place, worst, height, color=_colour(run), alpha=(slot + 1) / len(kinds))
                axes.bar_label(bar, [f"{worst:.2f}"], padding=3, fontsize=8)
        axes.set_yticks(range(len(runs)), [_plain_name(result, run) for run, _ in runs])
        axes.set_xlabel(f"% of the gradient's norm, at {list(result.error_shape or ())}")
        axes.invert_yaxis()
        axes.margins(x=0.12)
    titles = list({kind: 0 for result in results for run in result.runs for kind in run.grad_errors or ()})
    keys = [Patch(color="black", alpha=0.7 * slot / len(titles)) for slot in range(1, len(titles) + 1)]
    figure.legend(keys, titles, loc="outside lower center", ncols=6, frameon=False)
    where = report.gpu if report.kind == "timed" else "a CPU"
    figure.suptitle(f"Measured on {where}: the worse gradient's error against float64, lower is better")
    return figure


def _roofline(report: Report, roof: Peaks) -> Figure:
    bandwidth, peak = roof.copy_gigabytes_per_second * 1e9, roof.matmul_teraflops * 1e12
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    largest = [results[-1] for results in _measured(report).values() if results[-1].flops]
    keys = []
    least = 1.0
    for index, result in enumerate(largest):
        marker = MARKERS[index % len(MARKERS)]
        keys.append(Line2D([], [], color="black", marker=marker, fillstyle="none", linestyle="", label=result.workload))
        for run in _contenders(result):
            intensity = result.flops / result.min_traffic[run.passes]
            rate = 1e6 * result.flops / (run.cost or math.inf)
            axes.plot(intensity, rate, marker, color=_colour(run), markersize=8, alpha=0.85)
            axes.plot([], [], "s", color=_colour(run), label=run.label)
            least = min(least, intensity)
    intensities = np.array([least / 2, peak / bandwidth, 10 * peak / bandwidth])
    axes.plot(
        intensities, np.minimum(bandwidth * intensities, peak), label="measured copy and matmul", **_REFERENCE_LINE
    )
    axes.set_xlabel("useful FLOP per byte of minimum traffic")
    axes.set_ylabel("useful FLOP/s")
    axes.legend(handles=keys, loc="lower right", fontsize=8, frameon=False)
    _plain_ticks(axes.xaxis, "{x:g}")
    _plain_ticks(axes.yaxis)
    return _finished(figure, report, "roofline")


def _plain_ticks(axis: Axis, pattern: str | None = None) -> None:
    """A log axis would label itself with mathtext, which is off."""
    axis.set_major_formatter(pattern or EngFormatter(sep=""))
    axis.set_minor_formatter("")
