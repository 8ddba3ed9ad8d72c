"""The kernels that fetch a long row once, and the short soft cap, through their PTX."""

import math

import pytest
import torch

import tkernels as tk
from tests.emulator import Fault, Interleaving, machine
from tests.emulator.adapter import emulating
from tests.ops.cross_entropy.oracle import assert_close, assert_rivals_torch, doubled, error, exact, normal, step
from tkernels.frames.rows.kernels.tilings import WHOLE_ROWS
from tkernels.launcher.choose import choosing
from tkernels.launcher.tilings import config

pytestmark = [pytest.mark.compiled, pytest.mark.versions]


def trailing(lag):
    tile = config(4, ROWS=1, COLUMNS=8192, LAG=lag)
    return choosing(lambda kernel, problem, gpu: tile if kernel.tiling is WHOLE_ROWS else None)


def long_rows(classes=20001):
    return 3 * normal(4, classes, dtype=torch.bfloat16), torch.tensor([classes - 1, -100, 0, 9000])


@pytest.mark.parametrize(("seed", "resident"), [(0, 1), (1, 5), (2, 16)])
def test_trailing_programs_wait_for_their_row_however_they_are_interleaved(seed, resident):
    input, target = long_rows()
    expected = exact({"input": input}, target=target)
    with trailing(1), emulating("mixed", interleaving=Interleaving(seed, resident)):
        assert_close(tk.fused.cross_entropy(input, target, inplace=True), expected, ulps=3)


def test_a_program_that_trails_by_less_than_a_row_would_hang(monkeypatch):
    monkeypatch.setattr(machine, "MOST_BLOCKS", 3000)
    with trailing(-3), emulating(interleaving=Interleaving(0, 1)), pytest.raises(Fault, match="has not ended"):
        tk.fused.cross_entropy(*long_rows())


@pytest.mark.parametrize(("mode", "options"), [("high", {"logit_scale": 12.0}), ("low", {"softcap": 30.0})])
def test_one_sweep_with_hopeless_tokens_or_a_cap(mode, options):
    leaves = {"input": normal(4, 8), "linear_weight": normal(32801, 8, seed=2)}
    leaves = {name: leaf.bfloat16() for name, leaf in leaves.items()}
    options = {"target": torch.tensor([32800, -100, 0, 9000]), **options}
    with emulating(mode) as reports:
        actual = step(tk.linear_cross_entropy, leaves, **options)
    assert "one_sweep" in [report.kernel.name for report in reports]
    assert_rivals_torch(actual, leaves, **options)


@pytest.mark.parametrize("mode", ["mixed", "high", "low"])
def test_the_short_cap_keeps_its_bound_a_confident_token_and_a_saturated_slope(mode):
    input, target = 8 * normal(5, 4099, dtype=torch.bfloat16), torch.tensor([0, 4098, 7, 7, 7])
    input[2] = -40
    input[2, 7], input[3, 7], input[4, 7], input[0, 5] = 40, -300, -1e30, math.inf
    options = {"target": target, "softcap": 50.0, "reduction": "none"}
    losses, grads = exact({"input": input}, **options)
    with emulating(mode):
        found, slopes = step(tk.cross_entropy, {"input": input}, **options)
    assert ((doubled(found) - losses).abs() <= 50 * 2**-20 * 2).all()
    # float64's own loss is 0 here.
    assert math.isclose(found[2], 4098 * math.exp(-100 * math.tanh(0.8)), rel_tol=50 * 2**-19)
    assert math.isclose(slopes[3, 7], grads[3, 7], rel_tol=2**-7)
    assert slopes[4, 7] == slopes[0, 5] == 0
    assert error(slopes, grads) < 2**-8
