import math

import pytest
import torch
from sklearn.metrics import hinge_loss

import tkernels as tk
from tests.support import assert_step_accurate
from tkernels.catalog import OPS

INF, NAN = math.inf, math.nan
each_rule = pytest.mark.parametrize("rule", ["sum", "max"])


def step(backend, rows, labels, **options):
    input, target = backend.tensor(rows, torch.float32), backend.tensor(labels)
    results = backend.value_and_grad(tk.multi_margin_loss, input, target, **{"reduction": "none", **options})
    fused = tk.fused.multi_margin_loss(input, target, **{"reduction": "none", **options})
    torch.testing.assert_close(fused, results, rtol=0, atol=0, equal_nan=True)
    return results


def test_the_maximum_is_scikit_learns_hinge_loss(backend):
    arguments = backend.arguments(OPS["multi_margin_loss"].cases["max"], torch.float64, (200, 7))
    expected = hinge_loss(arguments["target"].cpu(), arguments["input"].cpu(), labels=range(7))
    assert backend.run(tk.multi_margin_loss, **arguments).item() == pytest.approx(expected, rel=1e-14)


@each_rule
def test_the_slope_at_the_kink_is_0(backend, rule):
    losses, grad = step(backend, [[1.0, 2.0, 0.0]], [1], rule=rule)
    assert (losses.tolist(), grad.tolist()) == ([0], [[0, 0, 0]])


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("classes", [5, 67, 5001, 70001])
def test_a_tie_goes_to_the_lowest_rival(backend, classes):
    rows = torch.zeros(3, classes)
    rows[1, [2, classes - 1]] = rows[2, [1, classes - 2, classes - 1]] = 1
    _, grad = step(backend, rows, [0, 0, 1], rule="max")
    assert grad.nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 2], [2, 1], [2, classes - 2]]


@each_rule
@pytest.mark.parametrize("squared", [False, True])
def test_a_rival_of_minus_infinity_costs_nothing(backend, rule, squared):
    losses, grad = step(backend, [[0.0, -INF], [-INF, -INF], [INF, 0.0]], [0, 0, 0], rule=rule, squared=squared)
    assert not losses.any()
    assert not grad.any()


@each_rule
def test_one_class_costs_nothing(backend, rule):
    assert [x.tolist() for x in step(backend, [[-3.0]], [0], rule=rule)] == [[0], [[0]]]


@each_rule
@pytest.mark.parametrize("column", [0, 1, 2])
def test_one_nan_score_reaches_its_rows_loss_and_gradient(backend, rule, column):
    rows = torch.tensor([[0.0, 5.0, 1.0]] * 2)
    rows[1, column] = NAN
    losses, grad = step(backend, rows, [0, 0], rule=rule)
    assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == [False, True]


@each_rule
def test_the_mean_divides_by_the_rows_that_count_and_not_their_weights(backend, rule):
    rows, weight = [[0.0, 1.0], [NAN, NAN], [3.0, 0.0]], backend.tensor([10.0, 100.0])
    loss, grad = step(backend, rows, [0, -100, 1], weight=weight, rule=rule, reduction="mean")
    share = 1 / 4 if rule == "sum" else 1 / 2
    assert loss.item() == (10 * 2 + 100 * 4) * share
    assert (grad / share).tolist() == [[-10, 10], [0, 0], [100, -100]]


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("case", ["weighted sum", "weighted max, unreduced"])
def test_rows_that_are_split_among_programs(kernels, case):
    op = OPS["multi_margin_loss"]
    assert_step_accurate(kernels, op, kernels.arguments(op.cases[case], shape=(2, 70001)) | {"reduction": "mean"})
    assert any("merge" in event.name for event in kernels.meter.events)


def test_mistakes_are_named():
    input, target = torch.empty(1, 2**24 + 1, device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
    with pytest.raises(ValueError, match=r"at most 2\^24 classes with rule='max'"):
        tk.multi_margin_loss(input, target, rule="max")
    with pytest.raises(ValueError, match="rule must be 'sum' or 'max'; got 'mean'"):
        tk.multi_margin_loss(input, target, rule="mean")
