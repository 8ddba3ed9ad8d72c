"""A report in words and tables: for the terminal, and as a page with its plots."""

import itertools
import textwrap
from pathlib import Path

from tkernels.perf import folders, plots
from tkernels.perf.results import Report, Result, Run, Spread
from tkernels.perf.text import Table, escaped, for_markdown, for_terminal, size

_COUNTED = (
    "No GPU ran. The kernels were interpreted with the plans of an {gpu}, and the bytes of every load and store "
    "were added up, for a baseline's Triton kernels too. A torch op is modelled: it reads its inputs and writes its "
    "outputs once. Large shapes ran on meta tensors, where the baselines take their path for CUDA, and their kernels "
    "on a few rows of the real length. A linear head's kernel that so few rows do not launch is modelled like a torch "
    "op. The minimum is the least that the work can move. torch.compile cannot be counted."
)
_TIMED = (
    "Device times are medians of graph replays from a cold L2, with the 20th to 80th percentile. Wall times are "
    "of calls made back to back. This run's peaks: a copy moves {copy:.0f} GB/s, and a {dtype} matmul "
    "does {matmul:.0f} TFLOP/s. 'Of copy' counts only the least bytes that the work can move."
)
_ERRORS = (
    "Measured {where}, on seeded normal values: the norm of each gradient's error against float64, as a share of that "
    "gradient's norm. Every size of the head is divided alike, and the budget with the logits, which leaves Liger and "
    "torch's chunked loss as many chunks as at the real size."
)
_ERRORS_ON_A_CPU = (
    " Those two take their path for CUDA, with matmuls that sum in float32 and round once. TRL takes its path for a "
    "CPU. tkernels runs its reference backend, which has the kernels' schedules."
)


def for_console(report: Report) -> str:
    """Each workload's whole job at the largest size that ran, and whatever did not run. The page has the rest."""
    largest = []
    for results in report.by_workload().values():
        largest += results[max((index for index, result in enumerate(results) if result.whole_runs), default=0) :]
    shown = [
        (result, [run for run in result.runs if run.status != "ok" or run in result.whole_runs]) for result in largest
    ]
    parts = [report.title, for_terminal(_runs(report, shown, notes=False)), textwrap.fill(_method(report), 110)]
    if report.kind == "timed":
        parts.append(for_terminal(_verdicts(report)))
    return "\n\n".join(parts)


def claim(folder: Path, *, with_results: bool) -> None:
    pictures = [f"{name}.png" for name in plots.NAMES]
    folders.claim(folder, "bench", pictures, {"results.json": Report.load} if with_results else {})


def write_page(report: Report, folder: Path) -> list[Path]:
    pictures = plots.draw(report, folder)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    everything = [(result, result.runs) for results in report.by_workload().values() for result in results]
    parts = [
        f"# {escaped(report.title)}",
        escaped(f"{folders.SIGNATURE} bench, with {versions}, at commit {report.commit or 'unknown'}."),
        escaped(_method(report)),
        *(f"![{picture.stem}]({picture.name})" for picture in pictures),
        *(["## Timed targets", for_markdown(_verdicts(report))] if report.verdicts else []),
        *_errors(report),
        "## All runs",
        for_markdown(_runs(report, everything, notes=True)),
    ]
    page = folder / folders.PAGE
    page.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return [page, *pictures]


def _method(report: Report) -> str:
    peaks = report.peaks
    if peaks is None:
        own = _COUNTED.format(gpu=report.gpu)
    else:
        copy, matmul = peaks.copy_gigabytes_per_second, peaks.matmul_teraflops
        own = _TIMED.format(copy=copy, matmul=matmul, dtype=peaks.matmul_dtype)
    sources = ", ".join(sorted({source for result in report.results for source in result.sources}))
    cut = f" The run ended after {len(report.results)} of {report.planned} results." * (
        len(report.results) < report.planned
    )
    return (
        "Each answer was checked first. Checks are off, and the gradient that reaches the loss is a 1 that is made "
        f"ahead. {own} Configurations: {sources}.{cut}"
    )


def _errors(report: Report) -> list[str]:
    rows = []
    kinds = list({kind: 0 for result in report.results for run in result.runs for kind in run.grad_errors or ()})
    columns = list(itertools.product(kinds, ("input", "linear_weight")))
    for result in itertools.chain.from_iterable(report.by_workload().values()):
        for index, run in enumerate(run for run in result.runs if run.grad_errors):
            heading = [""] * 3 if index else [result.workload, size(result.shape), size(result.error_shape or ())]
            errors = [_figure((run.grad_errors or {}).get(kind, {}).get(name), "{:.2%}") for kind, name in columns]
            rows.append([*heading, run.implementation, *errors])
    is_timed = report.kind == "timed"
    method = _ERRORS.format(where="on the GPU" if is_timed else "on a CPU") + _ERRORS_ON_A_CPU * (not is_timed)
    headers = ["workload", "shape", "measured at", "implementation", *(f"{name}, {kind}" for kind, name in columns)]
    return ["## Errors of the gradients", method, for_markdown((headers, rows))] if rows else []


def _verdicts(report: Report) -> Table:
    rows = []
    for verdict in report.verdicts:
        measured = verdict.measured
        outcome = "not measured" if measured is None else "met" if measured >= verdict.wanted else "MISSED"
        sizes = ", ".join(f"{elements:,}" for elements in verdict.elements)
        rows.append([verdict.goal, f"{verdict.wanted:.2f}x", _figure(measured, "{:.2f}x"), sizes, outcome])
    return ["target", "wanted", "measured", "at elements", "verdict"], rows


def _runs(report: Report, groups: list[tuple[Result, list[Run]]], notes: bool) -> Table:
    figures = (
        ["device us", "vs eager", "of copy", "wall us"]
        if report.peaks
        else ["B/element", "minimum", "launches", "syncs", "matmuls"]
    )
    rows = []
    for result, runs in groups:
        for index, run in enumerate(sorted(runs, key=lambda run: run.passes != "forward")):
            heading = ["", ""] if index else [result.workload, size(result.shape)]
            peak = _figure(run.peak_bytes and run.peak_bytes / 1e6, "{:,.2f}")
            note = " ".join(filter(None, ["" if run.status == "ok" else run.status, run.note if notes else ""]))
            rows.append([*heading, run.implementation, run.passes, *_figures(report, result, run), peak, note])
    headers = ["workload", "shape", "implementation", "passes", *figures, "peak MB", "note"]
    width = len(headers) if any(row[-1] for row in rows) else -1
    return headers[:width], [row[:width] for row in rows]


def _figures(report: Report, result: Result, run: Run) -> list[str]:
    if run.counts:
        moved, minimum = run.counts.bytes / result.elements, result.min_traffic[run.passes] / result.elements
        matmuls = _figure(result.matmuls(run), "{:.3g}")
        return [f"{moved:.2f}", f"{minimum:.2f}", str(run.counts.launches), str(run.counts.syncs), matmuls]
    if not report.peaks:
        return [""] * 5
    speed = result.gigabytes_per_second(run)
    share = speed / report.peaks.copy_gigabytes_per_second if speed and report.peaks else None
    return [
        _spread(run.device_us),
        _figure(result.speedup(run), "{:.2f}x"),
        _figure(share, "{:.0%}"),
        _spread(run.wall_us),
    ]


def _spread(spread: Spread | None) -> str:
    return f"{spread.median:.1f} ({spread.low:.1f}-{spread.high:.1f})" if spread else ""


def _figure(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)
