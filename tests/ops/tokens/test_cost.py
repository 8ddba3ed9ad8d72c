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


def distill(leaves, **others):
    teacher = tk.LinearTeacher(sketch(len(leaves["input"]), H)[0], sketch(V, H)[0])
    return step(tk.linear_distill_loss, leaves, teacher=teacher, **others)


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
    for launch in {(x.kernel, x.plan.problem.bucket): x for x in found if "LAYOUT" in x.arguments}.values():
        binary = compile_launch(launch, "sm_90")
        assert (binary.spill_bytes, binary.loads[128] > 0) == (0, True)
