"""Counted budgets in bfloat16: bytes in the interpreter, products and peaks on meta tensors, and sm_90 code."""

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import labels, normal, step
from tests.ops.cross_entropy.test_cost import sketch
from tests.ops.tokens.oracle import FIELDS
from tests.support import instructions_per_element
from tkernels.launcher.execute import recording
from tkernels.launcher.plan import Gpu, planning_for
from tkernels.offline.compiler import compile_launch

BFLOAT16 = torch.bfloat16
H, V = 4096, 128256
SLICE = 2**28


def through(function, names, leaves, **others):
    """The upstream gradients are views, and so cost nothing."""
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    used = [getattr(found, name) for found in [function(**leaves, **others)] for name in names]
    return torch.autograd.grad(used, list(leaves.values()), [x.detach() for x in used])


@pytest.mark.parametrize(("each", "launches"), [((), 2), ((8,), 6)], ids=str)
def test_bytes_and_launches_of_every_statistic(interpreted, each, launches):
    input, options = normal(2, 32001, dtype=BFLOAT16), {"target": labels((2, *each), 32001), "stats": FIELDS}
    interpreted.run(tk.token_stats, input, **options)
    assert 2 * input.numel() < interpreted.meter.bytes <= 2.1 * input.numel()
    interpreted.run(through, tk.token_stats, FIELDS[:3], {"input": input}, **options)
    assert 6 * input.numel() < interpreted.meter.bytes <= 6.1 * input.numel()
    assert interpreted.meter.launches == launches


def test_bytes_and_launches_of_a_divergence(interpreted):
    student, teacher = (normal(2, 9001, dtype=BFLOAT16, seed=seed) for seed in (0, 1))
    options = {"teacher": teacher, "target": labels((2,), 9001), "divergence": "jsd", "hard_weight": 0.5}

    def counted(function, *given, **named):
        with planning_for(Gpu("tiny", 1)):
            interpreted.run(function, *given, **named, **options)
        meter = interpreted.meter
        assert meter.launches <= 4
        return meter.bytes / student.numel(), sum(event.distinct for event in meter.events) / student.numel()

    moved, distinct = counted(step, tk.distill_loss, {"input": student})
    assert (14 <= moved <= 14.1, 10 <= distinct <= 10.1) == (True, True)
    assert 6 <= counted(tk.fused.distill_loss, student)[1] <= 6.1


def head(interpreted, call, tokens, is_frozen, each=(), **options):
    """The products and the peak of `call`, which takes the leaves and the other arguments."""
    (input, _), (weight, _) = sketch(tokens, H), sketch(V, H)
    given = {"input": input, "linear_weight": weight, "target": input.new_empty((tokens, *each), dtype=torch.long)}
    leaves = {name: given.pop(name) for name in ("input", "linear_weight")[: 2 - is_frozen]}
    interpreted.run(call, leaves, **given, **options)
    return interpreted.meter.product_flops / (2 * tokens * H * V), interpreted.meter.peak_bytes


@pytest.mark.parametrize(
    ("tokens", "is_frozen", "names", "options", "products", "most"),
    [
        (4096, False, ["log_prob"], {}, 3, lambda n: 2 * n * V + 2 * V * H + 4 * n * H),
        (2048, True, FIELDS[:2], {}, 2, lambda n: 2 * n * V + 2 * n * H),
        (16384, True, ["log_prob"], {}, 2, lambda n: 2 * 2048 * V + 6 * n * H),
        (16384, True, ["log_prob"], {"logits_dtype": torch.float32}, 2, lambda n: 6 * 2048 * V + 6 * n * H),
        (16384, True, FIELDS[:2], {}, 4, lambda n: 2 * 2048 * V + 6 * n * H),
        (16384, False, FIELDS[:2], {}, 4, lambda n: 2 * V * H + 6 * n * H + SLICE),
        (16384, False, FIELDS[:2], {"logits_dtype": torch.float32}, 4, lambda n: 2 * V * H + 6 * n * H + SLICE),
        (16384, True, ["log_prob"], {"each": (4,)}, 3, lambda n: 6 * n * H + SLICE),
    ],
)
def test_products_and_peak_of_llamas_head(interpreted, tokens, is_frozen, names, options, products, most):
    def call(leaves, **others):
        return through(tk.linear_token_stats, names, leaves, **others, stats=["entropy"])

    found, peak = head(interpreted, call, tokens, is_frozen, **options)
    assert (found, peak <= 1.02 * most(tokens)) == (products, True)


def test_without_a_gradient_one_slice_is_held(interpreted):
    products, peak = head(interpreted, lambda leaves, **x: tk.linear_token_stats(**leaves, **x).log_prob, 16384, False)
    assert (products, peak <= 1.1 * SLICE) == (1, True)


def test_stats_beside_a_loss_cost_no_product(interpreted):
    def call(leaves, **others):
        return step(lambda **given: tk.linear_cross_entropy(**given, stats=FIELDS)[0], leaves, **others)

    assert head(interpreted, call, 16384, False)[0] == 3


def distill(leaves, **others):
    teacher = tk.LinearTeacher(sketch(len(leaves["input"]), H)[0], sketch(V, H)[0])
    return step(tk.linear_distill_loss, leaves, teacher=teacher, **others)


@pytest.mark.parametrize(
    ("tokens", "is_frozen", "reduction", "products"),
    [(8192, False, "mean", 4), (8192, True, "mean", 3), (1024, False, "none", 4), (8192, False, "none", 6)],
)
def test_products_and_peak_of_two_heads(interpreted, tokens, is_frozen, reduction, products):
    found, peak = head(interpreted, distill, tokens, is_frozen, reduction=reduction, divergence="jsd")
    teacher, gradients = 2 * (tokens + V) * H, (0 if is_frozen else 6 * V * H) + 4 * tokens * H
    assert (found, peak - teacher <= 10 * 1024 * V + gradients) == (products, True)


def test_the_launches_of_a_slice_and_of_a_chunk(interpreted):
    def launches(call, tokens, **options):
        head(interpreted, call, tokens, False, **options)
        return interpreted.meter.launches

    def stats(leaves, **others):
        return through(tk.linear_token_stats, FIELDS[:2], leaves, **others, stats=["entropy"])

    # Four products, the kernel, and two that clear the hidden states of ignored tokens.
    assert launches(distill, 8192) - launches(distill, 4096) == 7 * 4
    assert launches(stats, 16384, memory_budget=SLICE // 2) - launches(stats, 16384) == 6 * 16


@pytest.mark.versions
@pytest.mark.parametrize("classes", [128256, pytest.param(50257, marks=pytest.mark.slow)])
def test_instructions_for_each_logit_with_entropy(interpreted, classes):
    input, target = sketch(4096, classes)
    with recording() as found:
        through(tk.token_stats, FIELDS[:2], {"input": input}, target=target, stats=["entropy"])
    assert [instructions_per_element(launch) <= limit for launch, limit in zip(found, (19, 38), strict=True)] == [
        True
    ] * 2


@pytest.mark.slow
@pytest.mark.versions
def test_real_rows_have_wide_accesses_and_do_not_spill(interpreted):
    (input, target), (hidden, _) = sketch(4096, 50257), sketch(4096, H)
    with recording() as found:
        tk.token_stats(input, target, stats=FIELDS)
        step(tk.distill_loss, {"input": input}, teacher=torch.empty_like(input), divergence="jsd")
        distill({"input": hidden}, linear_weight=sketch(V, H)[0], target=target, hard_weight=0.5, temperature=2.0)
    for launch in {x.plan.problem: x for x in found if "LAYOUT" in x.arguments}.values():
        binary = compile_launch(launch, "sm_90")
        assert (binary.spill_bytes, binary.loads[128] > 0) == (0, True)
