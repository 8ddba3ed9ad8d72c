"""Regressions of tkernels between two reports. The peers' figures are not ours to guard."""

from collections.abc import Iterator

from tkernels.perf.results import OURS, Report, Run, Spread
from tkernels.perf.text import size

SLOWER = 1.05
LARGER = 1.01


def require_comparable(old: Report, kind: str, gpu: str) -> None:
    if (old.kind, old.gpu) != (kind, gpu):
        raise ValueError(f"the old report was {old.kind} for {old.gpu}, and this run is {kind} for {gpu}")


def regressions(old: Report, new: Report) -> tuple[int, list[str]]:
    """How many runs the reports share, and a line for each figure that got worse."""
    require_comparable(old, new.kind, new.gpu)
    before, after = _our_runs(old), _our_runs(new)
    shared = [name for name in after if name in before and before[name].status == "ok"]
    return len(shared), [f"{name}: {change}" for name in shared for change in _worse(before[name], after[name])]


def _our_runs(report: Report) -> dict[str, Run]:
    return {
        f"{result.workload}, {size(result.shape)}, {run.passes}": run
        for result in report.results
        for run in result.runs
        if run.implementation == OURS
    }


def _worse(old: Run, new: Run) -> Iterator[str]:
    if new.status != "ok":
        yield f"now {new.status}"
        return
    amounts = {"peak bytes": (old.peak_bytes or 0, new.peak_bytes or 0)}
    if old.counts and new.counts:
        amounts |= {
            name: (getattr(old.counts, name), getattr(new.counts, name)) for name in ("bytes", "launches", "syncs")
        }
    yield from (f"{name} rose from {was:,} to {now:,}" for name, (was, now) in amounts.items() if now > LARGER * was)
    for clock, before, after in (("device", old.device_us, new.device_us), ("wall", old.wall_us, new.wall_us)):
        if before and after and _is_slower(before, after):
            yield f"{clock} time rose from {before.median:.1f} to {after.median:.1f} us"


def _is_slower(old: Spread, new: Spread) -> bool:
    return new.median > SLOWER * old.median and new.low > old.high
