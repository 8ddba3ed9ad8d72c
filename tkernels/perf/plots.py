"""Pictures of a report. Each title says whether its figures were counted, or on which GPU they were timed."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tkernels.perf.results import AUTOGRAD, COMPILED, EAGER, FUSED, Report, Result

COLOURS = {AUTOGRAD: "#0072b2", FUSED: "#56b4e9", EAGER: "#999999", COMPILED: "#e69f00"}
BAR = 0.21


def draw(report: Report, folder: Path) -> list[Path]:
    if report.kind == "counted":
        figures = {"traffic": _traffic(report), "launches": _launches(report)}
    else:
        figures = {"throughput": _throughput(report), "wall-time": _wall_time(report)}
    for name, figure in figures.items():
        # Panels repeat their labels, and an op may lack an implementation.
        handles = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(folder / f"{name}.png", dpi=110)
    return [folder / f"{name}.png" for name in figures]


def _traffic(report: Report) -> Figure:
    def over_floor(result: Result) -> dict[str, float]:
        return {name: counts.bytes / result.floor_bytes for name, counts in result.counted.items()}

    figure, axes = _bars(report, -1, over_floor, "{:.2f}", "memory traffic, forward plus backward")
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label="floor", zorder=0)
    axes.set_xlabel("bytes moved / least bytes possible (lower is better)")
    return figure


def _launches(report: Report) -> Figure:
    def launches(result: Result) -> dict[str, float]:
        return {name: counts.launches for name, counts in result.counted.items()}

    figure, axes = _bars(report, -1, launches, "{:.0f}", "launches, forward plus backward")
    axes.set_xlabel("launches (lower is better)")
    return figure


def _wall_time(report: Report) -> Figure:
    def wall_us(result: Result) -> dict[str, float]:
        return {name: times.wall_us for name, times in result.timed.items()}

    figure, axes = _bars(report, 0, wall_us, "{:.0f}", "small calls, forward plus backward")
    axes.set_xlabel("wall time, µs (lower is better)")
    return figure


def _bars(
    report: Report, size: int, values: Callable[[Result], dict[str, float]], number: str, title: str
) -> tuple[Figure, Axes]:
    """A group of bars for each workload, at its size number `size`."""
    chosen = [results[size] for results in report.by_workload().values()]
    figure = Figure(figsize=(9, 1.6 + 0.7 * len(chosen)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(chosen):
        group = values(result)
        for slot, (name, value) in enumerate(group.items()):
            bar = axes.barh(row + BAR * (slot - (len(group) - 1) / 2), value, BAR, color=COLOURS[name], label=name)
            axes.bar_label(bar, fmt=number, padding=3, fontsize=8)
    axes.set_yticks(range(len(chosen)), [f"{result.workload}\n{list(result.shape)}" for result in chosen], fontsize=9)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{report.title}: {title}")
    return figure, axes


def _throughput(report: Report) -> Figure:
    workloads = report.by_workload()
    columns = min(len(workloads), 3)
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(max(4.2 * columns, 8), 1 + 3 * rows), layout="constrained")
    for index, (workload, results) in enumerate(workloads.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, xscale="log", xlabel="elements", ylabel="useful GB/s")
        for name in results[0].timed:
            speeds = [result.gigabytes_per_second(name) for result in results]
            axes.plot([result.elements for result in results], speeds, "o-", color=COLOURS[name], label=name)
        axes.axhline(report.copy_gigabytes_per_second or 0, color="black", linestyle="--", label="copy bandwidth")
        axes.set_ylim(bottom=0)
        axes.set_title(workload, fontsize=10)
    figure.suptitle(f"{report.title}: throughput, forward plus backward")
    return figure
