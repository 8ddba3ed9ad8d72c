"""Each op's timed targets, beside what a run measured."""

from collections.abc import Sequence

from tkernels.ops.spec import BUDGETED, Goal, Op
from tkernels.perf.results import OURS, Report, Result, Verdict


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
    if ours is None or report.ceilings is None:
        return None
    if ours.status in ("differs", "failed"):
        return 0.0
    if goal.against == "copy":
        speed = result.gigabytes_per_second(ours)
        return speed and goal.traffic * speed / report.ceilings.copy_gigabytes_per_second
    theirs = result.find(goal.against, goal.peer_passes or goal.passes)
    mine, other = (run and (run.wall_us if goal.clock == "wall" else run.device_us) for run in (ours, theirs))
    return other.median / mine.median if mine and other else None


def _describe(op: Op, goal: Goal) -> str:
    low, high = goal.elements[0], goal.elements[-1]
    sizes = f"up to {high:,}" if low == 0 else f"from {low:,}" if high > 2**60 else f"{low:,}"
    peer = f"{goal.against} {goal.peer_passes}" if goal.peer_passes else goal.against
    peer += f" of {goal.traffic:.2f} floors" if goal.traffic != 1 else ""
    case = f"{goal.case}, {BUDGETED} {goal.budget}" if goal.budget else goal.case
    return f"{op.name}: {case}, {goal.passes}, {sizes} elements, {goal.clock} time against {peer}"
