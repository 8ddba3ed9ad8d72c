import math

import pytest
import torch

import tkernels as tk
from tests.linear_head.support import forcing
from tests.ops.cross_entropy.oracle import doubled, error, labels, normal, step
from tests.ops.tokens.oracle import DIFFERENTIABLE, FIELDS, assert_stats_rival_torch, plain_linear_stats, stats_step
from tkernels.templates.linear_head import layer as layers

TOKENS, HIDDEN, CLASSES = 10, 8, 101
PLANS = {"kept": "kept", "in forward": "keeping", "tiles": "recompute_in_tiles", "rounds": "recompute_in_rows"}
SCHEDULES = tuple(PLANS)


@pytest.fixture
def forced(monkeypatch):
    """Three chunks of three tiles. The reference takes whole rows where it has more than log-probabilities to find."""

    def force(schedule):
        forcing(monkeypatch, PLANS[schedule])
        monkeypatch.setattr(layers, "DEFAULT_BUDGET", 2**20 if schedule == "kept" else 1)

    return force


def layer(device, dtype=torch.float32):
    shapes = {"input": (2, TOKENS // 2, HIDDEN), "linear_weight": (CLASSES, HIDDEN), "linear_bias": (CLASSES,)}
    return {name: normal(*shape, dtype=dtype, device=device, seed=len(name)) for name, shape in shapes.items()}


def some_ignored(device, each=()):
    target = labels((2, TOKENS // 2, *each), CLASSES, device)
    target[0, 1], target[1, 0] = -100, CLASSES - 1
    return target


def split(schedule, given):
    """The leaves, and the rest of the layer. Only a frozen head has its gradient early."""
    frozen = {name: given.pop(name) for name in ("linear_weight", "linear_bias") if schedule == "in forward"}
    return given, frozen


@pytest.mark.parametrize(
    ("schedule", "each", "through", "dtype"),
    [
        *[(schedule, (), DIFFERENTIABLE, torch.float32) for schedule in SCHEDULES],
        *[(schedule, (5,), DIFFERENTIABLE, torch.bfloat16) for schedule in ("kept", "tiles", "rounds")],
        ("in forward", (), ["log_prob"], torch.float32),
        ("in forward", (), ["log_prob"], torch.float16),
    ],
    ids=str,
)
def test_each_schedule(backend, forced, schedule, each, through, dtype):
    forced(schedule)
    leaves, frozen = split(schedule, layer(backend.device, dtype))
    options = {
        "target": some_ignored(backend.device, each),
        "stats": FIELDS,
        "temperature": 2.0,
        "softcap": 9.0,
        **frozen,
    }
    spoiled = {**leaves, "input": leaves["input"].clone()}
    spoiled["input"][0, 1] = math.nan
    actual = backend.run(stats_step, tk.linear_token_stats, spoiled, through, **options)
    assert_stats_rival_torch(actual, leaves, through, **options)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_float32_logits_keep_the_digits_that_bfloat16_would_round(backend, forced, schedule):
    forced(schedule)
    given, target = layer(backend.device, torch.bfloat16), some_ignored(backend.device)
    given["linear_bias"] += 20
    exact = plain_linear_stats(**{name: doubled(x) for name, x in given.items()}, target=target.cpu()).log_prob
    leaves, frozen = split(schedule, given)
    options = {"target": target, "stats": FIELDS, **frozen}
    wide, narrow = (stats_step(tk.linear_token_stats, leaves, **options, logits_dtype=x) for x in (torch.float32, None))
    assert error(wide[0], exact) < 1e-6 < 1e-3 < error(narrow[0], exact)
    assert_stats_rival_torch((*narrow[:6], *wide[6:]), leaves, **options)


@pytest.mark.parametrize("each", [(), (3,)], ids=str)
def test_skipping_ignored_tokens_changes_only_the_work(backend, each):
    leaves, options = layer(backend.device), {"target": some_ignored(backend.device, each), "stats": FIELDS}
    assert_stats_rival_torch(stats_step(tk.linear_token_stats, leaves, **options, skip_ignored=True), leaves, **options)


@pytest.mark.parametrize("schedule", ["kept", "tiles"])
def test_without_labels(backend, forced, schedule):
    forced(schedule)
    leaves, through = layer(backend.device), DIFFERENTIABLE[1:]
    assert_stats_rival_torch(stats_step(tk.linear_token_stats, leaves, through, stats=FIELDS[1:]), leaves, through)


@pytest.mark.parametrize("each", [(), (3,)], ids=str)
def test_a_bad_label_stops_the_step(kernels, forced, each):
    forced("tiles")
    given, target = layer(kernels.device), some_ignored(kernels.device, each)
    target.view(-1)[-1] = CLASSES
    with kernels.stops("label"):
        tk.linear_token_stats(**given, target=target, stats=["entropy"])


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize(("schedule", "skips"), [*[(x, False) for x in SCHEDULES], ("kept", True)])
def test_a_loss_gives_stats_beside_it(backend, forced, schedule, skips):
    forced(schedule)
    leaves, seen = layer(backend.device), []
    options = {"target": some_ignored(backend.device), "softcap": 9.0, "skip_ignored": skips}
    options |= {"reduction": "mean" if schedule == "in forward" else "none"}

    def with_stats(**given):
        loss, stats = tk.linear_cross_entropy(**given, stats=FIELDS[1:])
        seen.extend(stats)
        return loss

    actual = step(with_stats, leaves, **options)
    torch.testing.assert_close(actual, step(tk.linear_cross_entropy, leaves, **options))
    torch.testing.assert_close(seen, [*plain_linear_stats(**leaves, **options)])
    assert not any(x.requires_grad for x in seen)


@pytest.mark.slow
@pytest.mark.versions
def test_stats_of_several_labels_and_beside_a_loss_compile_to_one_graph(backend):
    def objective(input, linear_weight, linear_bias, target):
        found = tk.linear_token_stats(input, linear_weight, target, linear_bias=linear_bias, stats=FIELDS)
        loss, stats = tk.linear_cross_entropy(input, linear_weight, target[..., 0], stats=["argmax"])
        return loss + (found.log_prob.sum(-1) * (stats.argmax == found.argmax) + found.entropy).sum()

    torch.compiler.reset()
    compiled, leaves = torch.compile(objective, backend="aot_eager", fullgraph=True), layer(backend.device)
    target = some_ignored(backend.device, (3,))
    torch.testing.assert_close(step(compiled, leaves, target=target), step(objective, leaves, target=target))


def test_a_logits_dtype_that_no_product_writes_is_refused():
    with pytest.raises(ValueError, match=r"logits_dtype must be None, torch.float32 or .*; got torch.float16"):
        tk.linear_token_stats(**layer("cpu"), stats=["entropy"], logits_dtype=torch.float16)


@pytest.mark.slow
def test_the_first_compiled_call_with_a_frozen_head_in_chunks(backend):
    leaves, target = layer(backend.device), some_ignored(backend.device)
    input = leaves.pop("input").requires_grad_()

    def loss(input):
        return tk.linear_token_stats(input, **leaves, target=target, memory_budget=2**10).log_prob.sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*[torch.autograd.grad(function(input), input) for function in (compiled, loss)])


def test_an_ignore_index_without_labels_is_refused():
    with pytest.raises(ValueError, match="ignore_index needs labels as target; got 0 with target=None"):
        tk.linear_token_stats(**layer("cpu"), stats=["entropy"], ignore_index=0)
