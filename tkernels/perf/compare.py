"""Judge a report: against each op's timed targets, and for regressions of tkernels against an earlier one."""

from collections.abc import Iterator, Sequence

from tkernels.catalog.spec import BUDGETED, Goal, Op
from tkernels.perf.results import OURS, Report, Result, Run, Spread, Verdict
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


def judge(ops: Sequence[Op], report: Report) -> list[Verdict]:
    """A target holds for all its sizes, so it is judged by the worst. A wrong answer scores 0."""
    verdicts = []
    for op in ops:
        for goal in op.goals:
            results = [
                r for r in report.results if (r.op, r.case) == (op.name, goal.case) and r.elements in goal.elements
            ]
            ratios = {r.elements: ratio for r in results if (ratio := _ratio(goal, r, report)) is not None}
            verdicts.append(
                Verdict(_describe(op, goal), goal.speedup, min(ratios.values(), default=None), sorted(ratios))
            )
    return verdicts


def _ratio(goal: Goal, result: Result, report: Report) -> float | None:
    ours = result.find(f"{BUDGETED} {goal.budget}" if goal.budget else OURS, goal.passes)
    if ours is None or report.peaks is None:
        return None
    if ours.status in ("differs", "failed"):
        return 0.0
    if goal.against == "copy":
        speed = result.gigabytes_per_second(ours)
        return None if speed is None else goal.traffic * speed / report.peaks.copy_gigabytes_per_second
    theirs = result.find(goal.against, goal.baseline_passes or goal.passes)
    mine, other = (run and (run.wall_us if goal.clock == "wall" else run.device_us) for run in (ours, theirs))
    return other.median / mine.median if mine and other else None


def _describe(op: Op, goal: Goal) -> str:
    low, high = goal.elements[0], goal.elements[-1]
    sizes = f"up to {high:,}" if low == 0 else f"from {low:,}" if high > 2**60 else f"{low:,}"
    baseline = f"{goal.against} {goal.baseline_passes}" if goal.baseline_passes else goal.against
    baseline += f" of {goal.traffic:.2f} times the minimum traffic" if goal.traffic != 1 else ""
    case = f"{goal.case}, {BUDGETED} {goal.budget}" if goal.budget else goal.case
    return f"{op.name}: {case}, {goal.passes}, {sizes} elements, {goal.clock} time against {baseline}"
