import math

import torch

from tests.support import HINGE
from tkernels.launcher.choose import plan_on
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import H100, Problem
from tkernels.perf.results import Spread
from tkernels.tuning.race import CandidateCrashError, line_up, race


def run(times, spread=0.001, deadline=math.inf, wrong=(), statuses=None):
    """`times` holds each candidate's time by rank; a list gives successive timings, and None a crash."""
    device = torch.device("cpu")
    outcome = line_up(
        Launch(HINGE, plan_on(HINGE, Problem((10**6,), torch.float32), device), device, {}), H100, survives_a_hang=False
    )
    outcome.candidates = outcome.candidates[: len(times)]
    ranks = {str(candidate.config): rank for rank, candidate in enumerate(outcome.candidates)}
    for rank, candidate in enumerate(outcome.candidates):
        candidate.status = (statuses or {}).get(rank, "screened")
    timings = []

    def clock(config, milliseconds):
        rank = ranks[str(config)]
        timings.append(rank)
        time = times[rank].pop(0) if isinstance(times[rank], list) else times[rank]
        if time is None:
            raise CandidateCrashError("fell over")
        return Spread(time, time * (1 - spread), time * (1 + spread))

    race(outcome, lambda config: "off" if ranks[str(config)] in wrong else "", clock, deadline)
    return outcome, timings


def test_the_heuristic_leads_and_its_neighbours_follow():
    outcome, _ = run([1] * 5)
    assert outcome.candidates[0].name == "BLOCK=2048 num_warps=4"
    assert {candidate.name for candidate in outcome.candidates[1:]} == {
        "BLOCK=1024 num_warps=4",
        "BLOCK=4096 num_warps=4",
        "BLOCK=2048 num_warps=2",
        "BLOCK=2048 num_warps=8",
    }


def test_only_the_promising_candidates_get_the_long_runs():
    outcome, timings = run([10, 12, 8, 11, 9, 30])
    assert (outcome.winner, outcome.gain) == (2, 1.25)
    assert timings == [0, 1, 2, 3, 4, 5] + [0, 2, 4, 3] * 2


def test_the_heuristic_is_kept_unless_beaten_by_more_than_the_noise():
    assert run([10, 9.9])[0].winner == 0
    assert run([10, 9], spread=0.1)[0].winner == 0
    assert run([10, [5, 5, 10]])[0].winner == 0
    assert run([10, 9])[0].winner == 1


def test_a_wrong_candidate_is_never_timed_and_a_crash_does_not_end_the_race():
    outcome, timings = run([10, 1, None, [2, None], 9], wrong={1})
    assert [candidate.status for candidate in outcome.candidates] == ["timed", "wrong", "crashed", "crashed", "timed"]
    assert (outcome.winner, 1 in timings) == (4, False)


def test_a_spilling_rival_is_dropped_but_a_spilling_heuristic_is_still_the_time_to_beat():
    outcome, timings = run([10, 1, 20], statuses={0: "spills", 1: "spills"})
    assert (outcome.winner, 1 in timings) == (0, False)


def test_a_fallen_heuristic_gives_way_and_no_survivor_means_no_winner():
    assert run([10, 20], wrong={0})[0].winner == 1
    assert run([10, 20], wrong={0, 1})[0].winner is None


def test_a_heuristic_that_crashes_gets_a_second_chance_and_is_needed_for_a_winner():
    assert run([[None, 10, 10, 10], 20])[0].winner == 0
    assert run([None, 20])[0].winner is None


def test_past_the_deadline_only_the_heuristic_and_one_rival_run():
    assert set(run([10, 9, 1], deadline=0)[1]) == {0, 1}
