"""A report as a table, and as a folder of JSON, Markdown and plots."""

from pathlib import Path

from tabulate import tabulate

from tkernels.perf import plots
from tkernels.perf.results import EAGER, Report, Result

_COLUMNS = {
    "counted": ["bytes/element", "floor", "launches", "syncs"],
    "timed": ["device µs", "vs eager", "of copy", "wall µs"],
}
_METHODS = {
    "counted": (
        "No GPU ran. The kernels were interpreted with the plans of an {gpu}, and the bytes of every load and "
        "store were added up. Eager's bytes are a model: each op reads its inputs and writes its outputs once. "
        "The floor is the least that the work can move."
    ),
    "timed": (
        "Device times are medians from a cold L2. Wall times are means of calls made back to back. 'Of copy' is "
        "the least bytes that the work can move, per second, over this run's copy bandwidth of {copy:.0f} GB/s."
    ),
}


def table(report: Report, style: str) -> str:
    rows = []
    for workload, results in report.by_workload().items():
        for result in results:
            for index, name in enumerate([*result.counted, *result.timed]):
                heading = workload if result is results[0] and index == 0 else ""
                shape = "x".join(map(str, result.shape)) if index == 0 else ""
                rows.append([heading, shape, name, *_figures(report, result, name)])
    headers = ["workload", "shape", "implementation", *_COLUMNS[report.kind]]
    return tabulate(rows, headers, style, disable_numparse=True, colalign=["left"] * 3 + ["right"] * 4)


def method(report: Report) -> str:
    own = _METHODS[report.kind].format(gpu=report.gpu, copy=report.copy_gigabytes_per_second)
    return f"Forward plus backward, with checks off and the upstream gradient given. {own}"


def write(report: Report, folder: Path) -> list[Path]:
    results, page = folder / "results.json", folder / "README.md"
    report.save(results)
    pictures = plots.draw(report, folder)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    parts = [
        f"# {report.title}",
        f"Written by `tkernels bench` with {versions}.",
        method(report),
        *(f"![{picture.stem}]({picture.name})" for picture in pictures),
        table(report, "pipe"),
    ]
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return [results, page, *pictures]


def _figures(report: Report, result: Result, name: str) -> list[str]:
    if report.copy_gigabytes_per_second is None:
        counts = result.counted[name]
        moved, floor = counts.bytes / result.elements, result.floor_bytes / result.elements
        return [f"{moved:.2f}", f"{floor:.2f}", str(counts.launches), str(counts.syncs)]
    times = result.timed[name]
    return [
        f"{times.device_us:.1f}",
        f"{result.timed[EAGER].device_us / times.device_us:.2f}x",
        f"{result.gigabytes_per_second(name) / report.copy_gigabytes_per_second:.0%}",
        f"{times.wall_us:.1f}",
    ]
