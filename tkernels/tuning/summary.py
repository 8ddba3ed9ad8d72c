"""A sweep's record as tables and heat maps."""

import math
from collections import Counter
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tkernels.perf import folders
from tkernels.perf.plots import STYLE
from tkernels.perf.text import Table, escaped, for_markdown, for_terminal, size
from tkernels.tuning.record import Candidate, Outcome, Record

_FALLS = {"does not compile": "c", "too large": "L", "spills": "s", "crashed": "!", "wrong": "w"}
_KEY = "H heuristic, * winner; fell: " + ", ".join(f"{mark} {status}" for status, mark in _FALLS.items())


def for_console(record: Record) -> str:
    return "\n\n".join(filter(None, [record.title, for_terminal(_outcomes(record)), "\n".join(record.skipped)]))


def write_page(record: Record, folder: Path) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    fallen = [
        [outcome.kernel, _problem(outcome), candidate.name, candidate.status, candidate.note]
        for outcome in record.outcomes
        for candidate in outcome.candidates
        if candidate.status in _FALLS
    ]
    parts = [
        f"# {escaped(record.title)}",
        escaped(f"{folders.SIGNATURE} tune, with {versions}, at commit {record.commit or 'unknown'}."),
        for_markdown(_outcomes(record)),
        *map(escaped, record.skipped),
        "## Candidates that fell",
        for_markdown((["kernel", "problem", "configuration", "why", "detail"], fallen)) if fallen else "None.",
        "## Search spaces",
    ]
    with matplotlib.rc_context(STYLE):
        for kernel in dict.fromkeys(outcome.kernel for outcome in record.outcomes):
            _heat_map(record, kernel).savefig(folder / f"{kernel}.png", dpi=90, metadata=folders.PICTURE_METADATA)
            parts.append(f"![{kernel}]({kernel}.png)")
    (folder / folders.PAGE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _problem(outcome: Outcome) -> str:
    return ", ".join(filter(None, [outcome.dtype, size(outcome.bucket), outcome.variant]))


def _outcomes(record: Record) -> Table:
    rows = []
    for outcome in record.outcomes:
        heuristic = outcome.candidates[0]
        statuses = Counter(candidate.status for candidate in outcome.candidates)
        tally = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
        if record.gpu is None:
            verdict = [
                heuristic.name,
                f"{heuristic.registers} registers" if heuristic.status == "screened" else heuristic.status,
            ]
        elif outcome.winner is None:
            verdict = ["none", ""]
        elif outcome.candidates[outcome.winner].device_us is None:
            verdict = [outcome.candidates[outcome.winner].name, ""]
            tally = "stored earlier"
        else:
            gain = (
                "heuristic kept"
                if outcome.winner == 0
                else f"{outcome.gain:.2f}x"
                if outcome.gain
                else "heuristic fell"
            )
            verdict = [outcome.candidates[outcome.winner].name, gain]
        rows.append([outcome.kernel, _problem(outcome), *verdict, tally])
    return ["kernel", "problem", *(["winner", "gain"] if record.gpu else ["heuristic", "needs"]), "candidates"], rows


def _heat_map(record: Record, kernel: str) -> Figure:
    """A row for each problem and a column for each configuration."""
    outcomes = [outcome for outcome in record.outcomes if outcome.kernel == kernel]
    every = sorted((candidate for outcome in outcomes for candidate in outcome.candidates), key=_column_order)
    # Some configurations are only for some problems.
    blanks = {candidate.name: Candidate(candidate.config) for candidate in every}
    names = list(blanks)
    grid = [list((blanks | {c.name: c for c in outcome.candidates}).values()) for outcome in outcomes]
    values = [_heat(row, timed=record.gpu is not None) for row in grid]

    figure = Figure(figsize=(max(9.5, 5.5 + 0.3 * len(names)), 4.2 + 0.28 * len(outcomes)), layout="constrained")
    axes = figure.add_subplot(xlabel=_KEY)
    low, high, unit = (1, 2, "device time / best") if record.gpu else (16, 128, "registers per thread")
    image = axes.imshow(values, cmap="YlOrRd", vmin=low, vmax=high, aspect="auto", alpha=0.75)
    figure.colorbar(image, label=unit, extend="max")
    for y, (outcome, row) in enumerate(zip(outcomes, grid, strict=True)):
        winner = None if outcome.winner is None else outcome.candidates[outcome.winner]
        for x, candidate in enumerate(row):
            marks = (
                ("H" if candidate is outcome.candidates[0] else "")
                + ("*" if candidate is winner else "")
                + _FALLS.get(candidate.status, "")
            )
            axes.text(x, y, marks, ha="center", va="center", fontsize=9)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
    axes.set_yticks(range(len(outcomes)), list(map(_problem, outcomes)), fontsize=8)
    figure.suptitle(f"{record.title}: {kernel}")
    return figure


def _column_order(candidate: Candidate) -> tuple[int, ...]:
    """By the size of the tile, then by its warps, then by its shape."""
    tile = [value for name, value in candidate.config.items() if name.isupper() and name != "LAG"]
    return math.prod(tile), candidate.config["num_warps"], *tile


def _heat(row: list[Candidate], timed: bool) -> list[float]:
    if not timed:
        return [candidate.registers or math.nan for candidate in row]
    best = min((candidate.device_us.median for candidate in row if candidate.device_us), default=math.nan)
    return [candidate.device_us.median / best if candidate.device_us else math.nan for candidate in row]
