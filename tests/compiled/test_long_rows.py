"""The kernels that fetch a long row once, and the short soft cap, through their PTX."""

import math

import pytest
import torch

import tkernels as tk
from tests.emulator import Fault, Interleaving, machine
from tests.emulator.adapter import emulating
from tests.linear_head.support import forcing
from tests.ops.cross_entropy.oracle import assert_close, assert_rivals_torch, doubled, error, exact, normal, step
from tkernels.launcher.choose import choosing
from tkernels.launcher.tilings import config
from tkernels.templates.rows.kernels.tilings import WHOLE_ROWS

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
    monkeypatch.setattr(machine, "MAX_BLOCKS", 3000)
    with trailing(-3), emulating(interleaving=Interleaving(0, 1)), pytest.raises(Fault, match="has not ended"):
        tk.fused.cross_entropy(*long_rows())


@pytest.mark.parametrize(
    ("mode", "dtype", "options"),
    [
        ("high", torch.bfloat16, {"logit_scale": 12.0, "reduction": "none"}),
        ("low", torch.bfloat16, {"softcap": 30.0}),
        ("mixed", torch.float16, {"logit_scale": 3.0}),
    ],
    ids=str,
)
def test_the_early_schedule_with_hopeless_tokens_or_a_cap(mode, dtype, options, monkeypatch):
    forcing(monkeypatch, "keeping" if "reduction" in options else "adding")
    leaves = {"input": normal(4, 8, dtype=dtype), "linear_weight": normal(20001, 8, seed=2, dtype=dtype)}
    options = {"target": torch.tensor([20000, -100, 0, 9000]), "memory_budget": 60000, **options}
    with emulating(mode) as reports:
        actual = step(tk.linear_cross_entropy, leaves, **options)
    assert "tile_powers" in {report.kernel.name for report in reports}
    assert_rivals_torch(actual, leaves, **options)


@pytest.mark.parametrize("mode", ["mixed", "high", "low"])
def test_the_short_cap_keeps_its_bound_a_confident_token_and_a_saturated_slope(mode):
    input, target = 8 * normal(5, 4099, dtype=torch.bfloat16), torch.tensor([0, 4098, 7, 7, 7])
    input[2] = -40
    input[2, 7], input[3, 7], input[4, 7], input[0, 5] = 40, -300, -1e30, math.inf
    options = {"target": target, "softcap": 50.0, "reduction": "none"}
    losses, exact_grads = exact({"input": input}, **options)
    with emulating(mode):
        found, grads = step(tk.cross_entropy, {"input": input}, **options)
    assert ((doubled(found) - losses).abs() <= 50 * 2**-20 * 2).all()
    # float64's own loss is 0 here.
    assert math.isclose(found[2], 4098 * math.exp(-100 * math.tanh(0.8)), rel_tol=50 * 2**-19)
    assert math.isclose(grads[3, 7], exact_grads[3, 7], rel_tol=2**-7)
    assert grads[4, 7] == grads[0, 5] == 0
    assert error(grads, exact_grads) < 2**-8
