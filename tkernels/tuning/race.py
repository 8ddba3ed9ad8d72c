"""Choose a winner for one table key, whoever runs the candidates."""

import math
import time
from collections.abc import Callable, Mapping

from tkernels.launcher.choose import table_key
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import Gpu
from tkernels.perf.results import Spread
from tkernels.tuning.record import Candidate, Outcome

HEAT_MILLISECONDS = 10
FINAL_MILLISECONDS = 40
FINALISTS = 3
# Runs of one binary differ by about this much from one process to the next, however tight each spread is.
MIN_GAIN = 1.02

Config = Mapping[str, int]


class CandidateCrashError(RuntimeError):
    pass


def line_up(launch: Launch, gpu: Gpu, *, survives_a_hang: bool) -> Outcome:
    """The heuristic's configuration, then any unproven ones, then the rest of the space from near to far."""
    tiling, problem = launch.kernel.tiling, launch.plan.problem
    heuristic = tiling.heuristic(problem, gpu).all_kwargs()
    unproven = [config.all_kwargs() for config in tiling.unproven(problem) if survives_a_hang]

    def distance(config: Config) -> float:
        return sum(abs(math.log2((config.get(name) or 0.5) / (value or 0.5))) for name, value in heuristic.items())

    others = [config.all_kwargs() for config in tiling.space_for(problem) if config.all_kwargs() != heuristic]
    candidates = [Candidate(config) for config in (heuristic, *unproven, *sorted(others, key=distance))]
    return Outcome(*table_key(launch.kernel, problem), candidates)


def race(
    outcome: Outcome,
    check: Callable[[Config], str],
    clock: Callable[[Config, float], Spread],
    deadline: float,
    screen: Callable[[Candidate], None] = lambda candidate: None,
) -> None:
    """Fill in `outcome`: a short heat for each candidate until `deadline`, then two long finals for the best.

    `check` returns what is wrong with a candidate's answer. Either it or `clock` may raise CandidateCrashError.
    """

    def timed(candidate: Candidate, milliseconds: float) -> Spread | None:
        try:
            if candidate.status != "timed" and (fault := check(candidate.config)):
                candidate.status = "wrong"
                candidate.note = fault
                return None
            candidate.device_us = clock(candidate.config, milliseconds)
            candidate.status = "timed"
            candidate.note = ""
        except CandidateCrashError as error:
            candidate.status = "crashed"
            candidate.note = str(error)
            candidate.device_us = None
        return candidate.device_us

    heuristic = outcome.candidates[0]
    for index, candidate in enumerate(outcome.candidates):
        # The heuristic and one rival always run: it takes two to learn anything.
        if index > 1 and time.monotonic() > deadline:
            break
        screen(candidate)
        # A heuristic that spills is still what users would get, and so the time to beat.
        if candidate.status == "screened" or (candidate is heuristic and candidate.status == "spills"):
            timed(candidate, HEAT_MILLISECONDS)
        # The first to run pays for whatever the last race left behind. With no time to beat, there is no race.
        if heuristic.status == "crashed" and not timed(heuristic, HEAT_MILLISECONDS):
            return

    finalists = _by_time(outcome.candidates[1:])[:FINALISTS]
    # Each is timed twice, in turn, so that a drifting clock widens the spreads instead of picking the winner.
    entrants = _by_time([heuristic]) + finalists
    firsts = [timed(candidate, FINAL_MILLISECONDS) for candidate in entrants]
    for candidate, first in zip(entrants, firsts, strict=True):
        if first and (second := timed(candidate, FINAL_MILLISECONDS)):
            median = (first.median + second.median) / 2
            candidate.device_us = Spread(median, min(first.low, second.low), max(first.high, second.high))

    best = next((c for c in _by_time(finalists) if _beats(c.device_us, heuristic.device_us)), heuristic)
    outcome.winner = outcome.candidates.index(best) if best.device_us and heuristic.status != "crashed" else None


def _by_time(candidates: list[Candidate]) -> list[Candidate]:
    times = [(candidate.device_us.median, index) for index, candidate in enumerate(candidates) if candidate.device_us]
    return [candidates[index] for _, index in sorted(times)]


def _beats(rival: Spread | None, heuristic: Spread | None) -> bool:
    if rival is None or heuristic is None:
        return rival is not None
    return rival.high < heuristic.low and rival.median * MIN_GAIN < heuristic.median
