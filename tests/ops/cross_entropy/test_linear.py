import math

import pytest
import torch
import torch.nn.functional as F

import tkernels as tk
from tests.linear_head.support import forcing
from tests.ops.cross_entropy.oracle import (
    assert_rivals,
    assert_rivals_torch,
    error,
    exact,
    labels,
    normal,
    step,
    unfused_linear,
)
from tkernels.offline.meter import Meter
from tkernels.templates.linear_head import planner

# The plan of each, and its options.
SCHEDULES = {
    "rows": ("rows", {"memory_budget": 2**20}),
    "kept": ("kept", {"reduction": "none"}),
    "in forward, adding": ("adding", {"memory_budget": 3000}),
    "in forward, keeping": ("keeping", {"memory_budget": 6000, "reduction": "none"}),
    "recompute": ("recompute_in_tiles", {"memory_budget": 1, "reduction": "none"}),
}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES, indirect=True)


@pytest.fixture
def schedule(request, monkeypatch):
    forcing(monkeypatch, SCHEDULES[request.param][0])
    return request.param


def layer(backend, tokens=10, hidden=16, classes=40, dtype=torch.float32):
    where = {"dtype": dtype, "device": backend.device}
    return {
        "input": normal(tokens, hidden, **where),
        "linear_weight": normal(classes, hidden, seed=2, **where) / hidden**0.5,
        "linear_bias": normal(classes, seed=3, **where),
    }


def options_of(schedule, leaves):
    """The arguments that choose a schedule, labels, and an upstream gradient that differs for each token."""
    input, head, options = leaves["input"], leaves["linear_weight"], dict(SCHEDULES[schedule][1])
    grad_output = normal(*input.shape[:-1], seed=4).exp() if "reduction" in options else 2.0
    return {**options, "target": labels(input.shape[:-1], len(head), input.device), "grad_output": grad_output}


@each_schedule
def test_a_tied_weight_gets_both_of_its_gradients(backend, schedule):
    given = layer(backend)
    options, tokens = options_of(schedule, given), backend.tensor(range(10))

    def through(loss):
        return lambda table, **rest: loss(table[tokens.to(table.device)], table, **rest)

    leaves = {"table": given["linear_weight"]}
    actual, theirs = (step(through(loss), leaves, **options) for loss in (tk.linear_cross_entropy, unfused_linear))
    options["target"] = options["target"].cpu()
    assert_rivals(actual, theirs, step(through(unfused_linear), {"table": leaves["table"].cpu().double()}, **options))


@each_schedule
def test_a_second_backward_adds_the_same_gradient(backend, schedule):
    leaves = {name: leaf.requires_grad_() for name, leaf in layer(backend).items()}
    options = options_of(schedule, leaves)
    grad_output = backend.tensor(options.pop("grad_output"))
    loss = tk.linear_cross_entropy(**leaves, **options)
    for _ in range(2):
        loss.backward(grad_output, retain_graph=True)
    assert_rivals_torch(
        [loss, *(leaf.grad / 2 for leaf in leaves.values())], leaves, grad_output=grad_output, **options
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_schedule
def test_float32_weights_under_autocast(backend, schedule, dtype):
    leaves = layer(backend)
    options = options_of(schedule, {**leaves, "linear_weight": leaves["linear_weight"].to(dtype)})
    with torch.autocast(backend.device, dtype):
        actual = backend.run(step, tk.linear_cross_entropy, leaves, **options)
        theirs = step(unfused_linear, leaves, **options)
    assert {result.dtype for result in actual} == {torch.float32}
    for got, torchs, wanted in zip(actual, theirs, exact(leaves, **options), strict=True):
        assert torch.finfo(torch.float32).eps < error(got, wanted) <= 2 * error(torchs, wanted)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize(
    "heavy", [pytest.param(False, marks=pytest.mark.exhaustive), True], ids=["plain", "heavy weights and z-loss"]
)
@each_schedule
def test_under_a_float16_loss_scale_classes_that_are_no_label_keep_their_gradient(backend, schedule, heavy):
    """Probabilities near 1 / 3000, over the tokens of a large batch, are 0 in float16 without the scale."""
    leaves = layer(backend, tokens=6, classes=3000, dtype=torch.float16)
    options = options_of(schedule, leaves)
    options |= (
        {"weight": normal(3000, device=backend.device).exp() * 20, "z_loss": 0.01, "logit_scale": 2.0} if heavy else {}
    )
    options["grad_output"] *= 65536 / 32768 if "reduction" in options else 32768
    options |= {} if "reduction" in options else {"normalizer": 32768}
    actual, theirs = (step(loss, leaves, **options) for loss in (tk.linear_cross_entropy, unfused_linear))
    unused = torch.ones(3000, dtype=torch.bool).index_fill(0, options["target"].cpu(), False)
    for got, torchs, wanted in list(zip(actual, theirs, exact(leaves, **options), strict=True))[1:]:
        part = unused if len(wanted) == 3000 else slice(None)
        assert error(got.cpu()[part], wanted[part]) <= 2 * error(torchs.cpu()[part], wanted[part]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bfloat16_weight_gradient_over_32_chunks_is_as_accurate_as_over_one(backend, reduction, monkeypatch):
    monkeypatch.setattr(planner, "_chunk_rows", lambda work, budget, *_: 256 if budget > 1 else 8)
    monkeypatch.setattr(planner, "choose", planner.choose.__wrapped__)
    leaves = layer(backend, tokens=256, classes=16, dtype=torch.bfloat16)
    options = {"target": labels((256,), 16, backend.device), "reduction": reduction}
    wanted = exact(leaves, **options)[2]
    whole, chunked = (step(tk.linear_cross_entropy, leaves, memory_budget=x, **options)[2] for x in (None, 1))
    assert error(chunked, wanted) <= 1.1 * error(whole, wanted)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kept", [0, 4])
def test_skipping_ignored_tokens_takes_them_out_of_the_products_for_one_sync(backend, reduction, kept):
    leaves = layer(backend)
    options = {
        "target": labels((10,), 40, backend.device),
        "reduction": reduction,
        "linear_bias": leaves.pop("linear_bias"),
    }
    options["target"][: 10 - kept] = -100
    with Meter() as meter:
        actual = step(tk.linear_cross_entropy, leaves, skip_ignored=True, **options)
    torch.testing.assert_close(actual, step(tk.linear_cross_entropy, leaves, **options))
    assert (meter.syncs, meter.matmul_flops) == (1, 3 * 2 * kept * 16 * 40)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("wild", [1e8, math.nan])
@pytest.mark.parametrize("trained", [("input",), ("input", "linear_weight", "linear_bias")], ids=["frozen", "trained"])
def test_an_ignored_tokens_upstream_gradient_reaches_nothing(backend, dtype, wild, trained):
    """As in a mean for each sequence, when one has no labels."""
    given = layer(backend, dtype=dtype)
    options = options_of("in forward, keeping", given)
    options["target"][3] = -100
    leaves = {name: given.pop(name) for name in trained}
    expected = step(tk.linear_cross_entropy, leaves, **given, **options)
    options["grad_output"][3] = wild
    torch.testing.assert_close(step(tk.linear_cross_entropy, leaves, **given, **options), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@each_schedule
def test_an_ignored_tokens_hidden_state_reaches_nothing(backend, schedule, dtype):
    leaves = layer(backend, dtype=dtype)
    options = options_of(schedule, leaves)
    options["target"][[0, 5, 9]] = -100
    expected = step(tk.linear_cross_entropy, leaves, **options)
    leaves["input"][[0, 5, 9], 3] = backend.tensor([math.nan, math.inf, -math.inf], dtype)
    torch.testing.assert_close(backend.run(step, tk.linear_cross_entropy, leaves, **options), expected, rtol=0, atol=0)


def test_an_ignored_tokens_hidden_state_reaches_no_second_derivative():
    def penalty(loss, input, linear_weight, target):
        (grad,) = torch.autograd.grad(loss(input, linear_weight, target), linear_weight, create_graph=True)
        return grad.square().sum()

    input, head, target = (
        normal(3, 4, dtype=torch.float64),
        normal(5, 4, dtype=torch.float64),
        torch.tensor([-100, 1, 2]),
    )
    expected = step(penalty, {"input": input, "linear_weight": head}, loss=unfused_linear, target=target)
    input[0] = math.nan
    actual = step(penalty, {"input": input, "linear_weight": head}, loss=tk.linear_cross_entropy, target=target)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_scaling_the_class_weights_changes_nothing_beside_a_z_loss(backend, dtype):
    leaves, weight = layer(backend, dtype=dtype), normal(40, device=backend.device).exp()
    options = {**options_of("rows", leaves), "z_loss": 0.1}
    light, heavy = (step(tk.linear_cross_entropy, leaves, weight=weight * x, **options) for x in (2.0**-20, 2.0**20))
    torch.testing.assert_close(light, heavy, rtol=0, atol=0)
    assert_rivals_torch(light, leaves, weight=weight, **options)


def test_recomputed_logits_leave_a_certain_token_without_a_gradient(backend):
    head, target = normal(200, 1024, device=backend.device) / 32, labels((12,), 200, backend.device)
    leaves = {"input": 60 * head[target] + normal(12, 1024, device=backend.device), "linear_weight": head}
    _, *grads = step(tk.linear_cross_entropy, leaves, target=target, reduction="none", memory_budget=800)
    _, *tiny = exact(leaves, target=target, reduction="none")
    assert all(grad.norm() <= 2 * wanted.norm() < 1e-6 for grad, wanted in zip(grads, tiny, strict=True))


def test_types_that_differ_need_autocast():
    with pytest.raises(TypeError, match=r"linear_weight must have input's type, torch.bfloat16, or run under autocast"):
        tk.linear_cross_entropy(torch.ones(2, 3).bfloat16(), torch.ones(4, 3), torch.tensor([0, 1]))


@pytest.mark.parametrize("schedule", ["in forward, adding", "recompute"], indirect=True)
def test_offsets_past_2_to_the_31_in_the_weight(kernels, schedule):
    leaves = layer(kernels, classes=17, dtype=torch.bfloat16)
    near, options = leaves["linear_weight"], options_of(schedule, leaves)
    far = near.new_empty_strided(near.shape, (2**27 + 16, 1)).copy_(near)
    actual = step(tk.linear_cross_entropy, {**leaves, "linear_weight": far}, **options)
    assert_rivals_torch(actual, leaves, ulps=1, **options)


def test_a_vocabulary_of_102400(kernels):
    leaves = layer(kernels, tokens=2, hidden=4, classes=102400)
    options = {"target": kernels.tensor([102399, 65536])}
    assert_rivals_torch(kernels.run(step, tk.linear_cross_entropy, leaves, **options), leaves, **options)


def test_a_single_token_needs_no_batch_axis(backend):
    input, head = normal(16, device=backend.device), normal(5, 16, device=backend.device)
    loss = backend.run(tk.linear_cross_entropy, input, head, backend.tensor(2), reduction="none")
    assert math.isclose(float(loss), float(F.cross_entropy(head @ input, backend.tensor(2))), rel_tol=1e-5)
