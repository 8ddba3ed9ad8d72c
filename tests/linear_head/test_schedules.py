"""Every schedule against float64, over shapes, layouts, types, options and budgets. The meter poisons fresh memory."""

import functools
import math
import random

import pytest
import torch

import tkernels as tk
from tests.linear_head.support import forcing
from tests.ops.cross_entropy.oracle import doubled, error, labels, normal, step, unfused_linear
from tests.ops.tokens.oracle import plain_linear_stats
from tests.support import tier
from tkernels.catalog.distill import eager as unfused_distill
from tkernels.templates.linear_head.template import planning

PLANS = ("keeping", "adding", "rows", "kept", "recompute_in_tiles", "recompute_in_rows")
TYPES = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32": (torch.float32, None),
    "float64": (torch.float64, None),
    "autocast": (torch.float32, torch.bfloat16),
    "float16 autocast": (torch.float32, torch.float16),
}


def some(draw, **options):
    return {name: value for name, value in options.items() if draw.random() < 0.3}


def cross_entropy(draw, shape, classes, dtype, device):
    options = some(
        draw, label_smoothing=0.1, z_loss=0.01, reduction="none", weight=normal(classes, device=device).exp()
    )
    # Some weights are negative, but too few to cancel the loss, whose relative error would then mean nothing.
    options |= some(draw, token_weight=normal(*shape, device=device, seed=5) + 1)

    def theirs(token_weight=None, **given):
        if token_weight is None:
            return unfused_linear(**given)
        losses = unfused_linear(**given | {"reduction": "none"}) * token_weight
        return losses if given.get("reduction") else losses.sum() / (given["target"] != -100).sum()

    if "token_weight" in options:
        # Class weights would give the z-loss a divisor of its own.
        options.pop("weight", None)
    return functools.partial(tk.linear_cross_entropy, **some(draw, logits_dtype=torch.float32)), theirs, options


def token_stats(draw, shape, classes, dtype, device):
    used = draw.choice([["log_prob"], ["log_prob"], ["log_prob", "entropy"], ["logsumexp"]])
    options = {"stats": used[-1:] + ["entropy", "argmax"] * (draw.random() < 0.5), **some(draw, temperature=0.8)}
    options |= some(draw, temperature=normal(*shape, device=device, seed=5).abs() + 0.5)
    if draw.random() < 0.2:
        options["target"] = labels((*shape, 3), classes, device)
    own = some(draw, used_in_loss=used, logits_dtype=torch.float32)

    def through(function, **more):
        def loss(**given):
            found = function(**given, **more)
            return sum(x.sum(-1) if x.ndim > len(shape) else x for x in (getattr(found, name) for name in used))

        return loss

    return through(tk.linear_token_stats, **own), through(plain_linear_stats), options


def distillation(draw, shape, classes, dtype, device):
    states, head = normal(*shape, 24, device=device, seed=7), normal(classes, 24, device=device, seed=8) / 3
    teacher = draw.choice([(states.to(dtype), head.to(dtype)), ((states @ head.T).to(dtype),)])
    options = {"divergence": draw.choice(["kl", "reverse_kl", "jsd", "tvd"])}
    options |= some(draw, temperature=2.0, hard_weight=0.25, reduction="none")

    def ours(**given):
        return tk.linear_distill_loss(teacher=tk.LinearTeacher(*teacher) if teacher[1:] else teacher[0], **given)

    def theirs(input, linear_weight, target, linear_bias=None, **given):
        mine = [x.to(input.device, input.dtype) for x in teacher]
        logits = torch.nn.functional.linear(input, linear_weight, linear_bias).flatten(0, -2)
        other = (torch.nn.functional.linear(*mine) if mine[1:] else mine[0]).flatten(0, -2)
        found = unfused_distill(logits, other, target.flatten(), **given)
        return found.view(shape) if found.ndim else found

    return ours, theirs, options


def centred(stock):
    """With smoothing, torch's gradient can be 18 ulp from that in long double. Centring the logits takes this out."""
    return lambda logits, *args, **kwargs: stock(logits - logits.logsumexp(1, keepdim=True), *args, **kwargs)


LOSSES = (cross_entropy, token_stats, cross_entropy, distillation)
SEEDS = [pytest.param(seed, marks=tier(quick=seed < 8, ci=seed < 56)) for seed in range(720)]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_call_rivals_torch(backend, monkeypatch, seed):
    """The seed takes plans, losses and types in turn, and draws the rest."""
    draw, device = random.Random(seed), backend.device
    forcing(monkeypatch, PLANS[seed % 6])
    dtype, autocast_dtype = list(TYPES.values())[(seed // 24 + seed // 6 + seed) % 6]
    shape, hidden, classes = (2, draw.choice([3, 5])), draw.choice([20, 64, 72]), draw.choice([50, 144, 331])
    ours, theirs, options = LOSSES[seed // 6 % 4](draw, shape, classes, dtype, device)
    options = {"target": labels(shape, classes, device)} | options | some(draw, softcap=5.0, logit_scale=-0.7)
    options["target"][0, 1], options["target"][1, 0] = -100, classes - 1
    layer = {
        "input": normal(2, shape[1] + 1, hidden, dtype=dtype, device=device)[:, :-1],
        "linear_weight": (normal(classes, hidden, device=device, seed=2) * 2 / hidden**0.5).to(dtype),
        **some(draw, linear_bias=normal(classes, dtype=dtype, device=device, seed=3)),
    }
    layer["input"] = layer["input"] if draw.random() < 0.3 else layer["input"].contiguous()
    trained = draw.choice([list(layer)] * 4 + [["input"], list(layer)[-1:]])
    leaves, options = {name: layer.pop(name) for name in trained}, options | layer
    budget = draw.choice([1, 600, 2000]) * dtype.itemsize if PLANS[seed % 6] not in ("rows", "kept") else 60000
    own = {"memory_budget": budget, **some(draw, skip_ignored=True)}

    def run(function, given, **more):
        def loss(**all_given):
            with torch.autocast(device, autocast_dtype, enabled=autocast_dtype is not None):
                value = function(**all_given)
            return value * (1 + torch.arange(value.numel(), device=value.device).view(value.shape) % 3)

        return step(loss, given, **more)

    clean = leaves | options
    spoiled = clean | {"input": clean["input"].clone()}
    spoiled["input"] = torch.empty_strided(clean["input"].shape, clean["input"].stride(), dtype=dtype, device=device)
    spoiled["input"].copy_(clean["input"])[0, 1] = math.nan
    given = {name: spoiled.pop(name) for name in leaves}
    with planning() as plans:
        if own.get("skip_ignored"):
            actual = run(ours, given, **spoiled, **own)
        else:
            actual = backend.run(run, ours, given, **spoiled, **own)
    if dtype == torch.float64:
        monkeypatch.setattr(torch.nn.functional, "cross_entropy", centred(torch.nn.functional.cross_entropy))
    torchs = run(theirs, leaves, **options)
    # In a single number, torch's own error may be small by luck.
    info, autocast_dtype = torch.finfo(autocast_dtype or dtype), None
    exact = run(
        theirs, *[{name: doubled(x) for name, x in leaves.items()}], **{k: doubled(x) for k, x in options.items()}
    )
    for got, other, wanted in zip(actual, torchs, exact, strict=True):
        assert error(got, wanted) <= max(2 * error(other, wanted), info.eps * (0.5 if info.bits == 16 else 16)), plans
