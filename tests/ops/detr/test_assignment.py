"""`linear_assignment` against SciPy's total, and against brute force where pairs are forbidden."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

import tkernels as tk
from tests.emulator.adapter import emulating
from tkernels.launcher.choose import override
from tkernels.ops.detr.kernels import solver
from tkernels.ops.detr.options import FAILED

INF = math.inf
COSTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(3, size=shape),
    # Each new row takes the place of all before it, so the paths are as long as they can be.
    "product": lambda rng, shape: np.outer(np.arange(1, shape[0] + 1), np.arange(1, shape[1] + 1)),
    "forbidden": lambda rng, shape: np.where(rng.random(shape) < 0.6, INF, rng.normal(size=shape)),
}


def drawn(kind, rows, columns, seed=0, dtype=torch.float32):
    return torch.tensor(COSTS[kind](np.random.default_rng(seed), (rows, columns)), dtype=dtype)


def pairs_and_total(cost, matches):
    """It also asserts that the matching is one to one."""
    columns = (matches >= 0).nonzero()[:, 0]
    rows = matches[columns].long()
    assert len(set(rows.tolist())) == len(rows)
    assert matches.min() >= -1
    return len(rows), float(cost[rows, columns].double().sum())


def by_scipy(cost):
    """Beside these costs, 1e6 is as good as forbidden."""
    chosen = cost.double()[linear_sum_assignment(cost.double().clamp(max=1e6))]
    return int(chosen.isfinite().sum()), float(chosen[chosen.isfinite()].sum())


def by_brute_force(cost):
    rows = (cost if cost.shape[0] <= cost.shape[1] else cost.T).tolist()
    choices = (
        [row[column] for row, column in zip(rows, columns, strict=True) if row[column] < INF]
        for columns in itertools.permutations(range(max(cost.shape)), len(rows))
    )
    best = min(choices, key=lambda chosen: (-len(chosen), sum(chosen)))
    return len(best), sum(best)


def assert_cheapest(backend, cost, oracle=by_scipy):
    matches = backend.run(tk.linear_assignment, cost.to(backend.device)).cpu()
    assert pairs_and_total(cost, matches) == pytest.approx(oracle(cost), rel=1e-6, abs=1e-5)


@pytest.mark.parametrize("shape", [(5, 8), (6, 6), (9, 4)], ids=str)
@pytest.mark.parametrize("kind", COSTS)
def test_the_total_is_scipys(backend, kind, shape):
    assert_cheapest(backend, drawn(kind, *shape))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 20), (22, 20)], ids=str)
def test_the_total_is_scipys_where_most_columns_are_contested(backend, shape):
    """Only here do searches go far enough to need the duals that earlier ones left."""
    for seed in range(2):
        assert_cheapest(backend, drawn("normal", *shape, seed))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", COSTS)
def test_the_total_is_scipys_at_many_sizes(backend, kind, dtype):
    for seed, shape in enumerate(itertools.product((1, 2, 7, 16, 33), (1, 3, 16, 32))):
        assert_cheapest(backend, drawn(kind, *shape, seed, dtype))


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 200), marks=pytest.mark.exhaustive)], ids=str)
def test_forbidden_pairs_leave_the_cheapest_of_the_largest_matchings(backend, seeds):
    for seed in seeds:
        assert_cheapest(backend, drawn("forbidden", 3 + seed % 4, 5 - seed % 3, seed), by_brute_force)


@pytest.mark.parametrize(
    ("cost", "matches"),
    [
        ([[1, INF], [2, INF]], [0, -1]),
        ([[2, INF], [1, INF]], [1, -1]),
        ([[INF, INF], [INF, INF]], [-1, -1]),
        # The cheap pair would leave a row out.
        ([[-100, 50], [60, INF]], [1, 0]),
        ([[INF, 3], [INF, 1], [INF, 2]], [-1, 1]),
    ],
)
def test_a_row_without_a_choice_stays_unmatched(backend, cost, matches):
    assert backend.run(tk.linear_assignment, backend.tensor(cost, torch.float32)).tolist() == matches


@pytest.mark.parametrize("kind", ["normal", "forbidden"])
def test_a_crowd_of_several_rounds(backend, kind):
    assert solver.lanes_for(4) == 32
    assert_cheapest(backend, drawn(kind, 200, 4))


def test_more_boxes_than_queries_take_about_a_step_for_each_query(interpreted):
    """If the boxes entered one by one, each past the last query would search through all the queries."""
    cost = drawn("normal", 56, 24)
    interpreted.run(tk.linear_assignment, cost)
    # Each step reads one query's costs.
    assert interpreted.meter.events[0].read <= 2 * cost.nbytes


def test_ties_go_to_the_lowest_free_column(kernels):
    assert kernels.run(tk.linear_assignment, kernels.tensor(torch.zeros(3, 5))).tolist() == [0, 1, 2, -1, -1]


def test_images_own_their_rows_in_each_layer_and_padding_is_not_read(backend):
    cost = torch.stack([drawn("normal", 12, 3, seed) for seed in range(2)])
    cost[:, [0, 10, 11]] = math.nan
    offsets = [1, 3, 3, 10]
    with tk.configure(check=True):
        matches = tk.linear_assignment(cost.to(backend.device), offsets).cpu()
    assert matches.shape == (2, 3, 3)
    for layer, (image, (first, end)) in itertools.product(range(2), enumerate(itertools.pairwise(offsets))):
        own = cost[layer, first:end]
        assert pairs_and_total(own, matches[layer, image]) == pytest.approx(by_scipy(own))


@pytest.mark.parametrize("rows", [2, 5])
@pytest.mark.parametrize("bad", [math.nan, -INF])
def test_nan_or_minus_infinity_marks_its_own_problem(backend, bad, rows):
    cost = torch.stack([drawn("normal", rows, 3)] * 2).to(backend.device)
    cost[1, 1, 2] = bad
    matches = backend.run(tk.linear_assignment, cost)
    assert matches[0].tolist() == tk.linear_assignment(cost[0]).tolist()
    assert matches[1].tolist() == [FAILED] * 3
    with tk.configure(check=True), pytest.raises(ValueError, match=rf"cost\[1, 1, 2\] is {bad}, but"):
        tk.linear_assignment(cost)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 60), marks=pytest.mark.exhaustive)], ids=str)
def test_costs_that_overflow_the_duals_still_end_one_to_one_within_the_bound(interpreted, seeds):
    for seed in seeds:
        shape = (6, 7) if seed % 2 else (7, 6)
        cost = torch.tensor(np.random.default_rng(seed).choice([3.4e38, -3.4e38, INF, 0, 1], shape)).float()
        pairs_and_total(cost, interpreted.run(tk.linear_assignment, cost))
        # Each step reads the 7 costs of one of the 6 rows.
        assert interpreted.meter.events[0].read <= 6 * 7 // 2 * 7 * 4


@pytest.mark.parametrize("offsets", [[0, 3, 2], [0, 2, 5], [-1, 2, 4]], ids=str)
def test_bad_offsets_stop_the_step(backend, offsets):
    cost = backend.tensor(torch.zeros(4, 3))
    with backend.stops("offsets"):
        backend.run(tk.linear_assignment, cost, backend.tensor(offsets))
    with tk.configure(check=True), pytest.raises(ValueError, match=r"offsets\[\d\] is -?\d, but"):
        tk.linear_assignment(cost, offsets)


@pytest.mark.parametrize(
    ("shape", "offsets", "message"),
    [
        ((2, 4097), None, "cost must have at most 4096 columns.*; got 4097"),
        ((2**30 + 1, 2), None, "cost must have at most 1073741824 rows"),
        ((3,), None, r"cost must have shape \[..., rows, columns\]; got \[3\]"),
        ((2, 3), [], r"offsets must have shape \[1\]"),
    ],
)
def test_what_cannot_be_solved_is_refused(backend, shape, offsets, message):
    with pytest.raises(ValueError, match=message):
        tk.linear_assignment(backend.tensor(0.0).expand(shape), offsets)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2, 3)], ids=str)
def test_an_empty_side_matches_nothing(backend, shape):
    matches = tk.linear_assignment(backend.tensor(torch.zeros(shape)))
    assert matches.shape == (*shape[:-2], shape[-1])
    assert (matches == -1).all()


@pytest.mark.parametrize("shape", [pytest.param((20, 4096), marks=pytest.mark.slow), (3, 4096)], ids=str)
def test_the_most_columns(backend, shape):
    cost = drawn("normal", *shape)
    cost[:, -2:] -= 10
    assert_cheapest(backend, cost)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("kind", "shape", "warps"),
    [
        ("ties", (12, 300), (1, 4)),
        ("forbidden", (300, 9), (1, 4)),
        pytest.param("ties", (60, 70), (1, 2, 4, 8, 16), marks=pytest.mark.exhaustive),
        pytest.param("normal", (1100, 300), (4,), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_compiled_code_has_scipys_total_and_the_same_matches_for_any_warps(kind, shape, warps):
    cost, found = drawn(kind, *shape), []
    for config in solver.SOLVE_ASSIGNMENTS.tiling.space:
        if config.num_warps in warps:
            with override(solver.SOLVE_ASSIGNMENTS, config), emulating():
                found.append(tk.linear_assignment(cost))
    assert pairs_and_total(cost, found[0]) == pytest.approx(by_scipy(cost))
    assert [matches.tolist() for matches in found] == [found[0].tolist()] * len(warps)
