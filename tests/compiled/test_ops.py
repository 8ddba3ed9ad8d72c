"""Every op through the PTX that Triton emits for sm_90, with each approximate instruction at its worst."""

import importlib
import math
import pkgutil
from collections import Counter

import pytest
import torch

import tkernels as tk
from tests.compiled import calls
from tests.compiled.calls import Call
from tests.emulator.adapter import emulating
from tests.ops.cross_entropy.oracle import assert_close, normal, step
from tests.ops.tokens.test_top_k import exactly
from tests.support import (
    DTYPES,
    assert_accurate,
    cpu_step,
    every,
    grad_output_for,
    has_matmul,
    name_of,
    no,
    oracle,
    tier,
    turn_of,
)
from tkernels.catalog import OPS
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.kernel import Kernel
from tkernels.perf.steps import launches_of
from tkernels.templates.elementwise import Elementwise
from tkernels.templates.rows import RowLoss, RowSpec

pytestmark = pytest.mark.compiled

# With three rows, float64 is as far from the truth as what it would judge.
NARROW = (torch.float32, torch.bfloat16, torch.float16)
WORST_CASES = ("mixed", "high", "low")


def in_turn(group, *, ci_takes_every=1, versions=no, dtypes=DTYPES):
    """Each call in each type. In CI a call meets one type, and one way of being approximate."""
    earlier = Counter()
    for call in group:
        turn = turn_of(call.op, earlier[call.op.name])
        earlier[call.op.name] += 1
        for index, dtype in enumerate(dtypes):
            chosen = turn % ci_takes_every == 0 and index == turn // ci_takes_every % len(dtypes)
            marks, mode = tier(ci=chosen, versions=versions(call)), WORST_CASES[(turn + index) % len(WORST_CASES)]
            yield pytest.param(call, dtype, mode, id=f"{call}-{name_of(dtype)}-{mode}", marks=marks)


def own_calls():
    """A head compiles many kernels, so the oldest stack takes only those of its cases that reach a new one."""
    others = [call for call in calls.own_shapes() if not has_matmul(call.op)]
    heads = [call for call in calls.own_shapes() if has_matmul(call.op)]
    needed = calls.with_new_kernels(heads, others, torch.bfloat16)
    return in_turn(calls.own_shapes(), versions=lambda call: call in others or call in needed)


def benchmark_calls():
    """The oldest stack takes those with a kernel that no case reaches at its own shape."""
    needed = calls.with_new_kernels([call for call, _ in calls.benchmark_shapes()], calls.own_shapes(), torch.bfloat16)
    for call, dtype in calls.benchmark_shapes():
        yield from in_turn([call], versions=lambda each: each in needed, dtypes=[dtype])


CALLS = [
    *own_calls(),
    *benchmark_calls(),
    *in_turn(calls.with_a_tensor_normalizer(), versions=every, dtypes=NARROW[:1]),
    *in_turn(calls.split_rows([call for call, _ in calls.benchmark_shapes()]), versions=every, dtypes=NARROW),
    *in_turn(calls.stretched_shapes(), ci_takes_every=7, dtypes=NARROW),
    *in_turn(calls.other_layouts(), ci_takes_every=23),
]


def assert_no_element_is_far(op, arguments, grad_output, actual):
    """A norm can hide a few wrong elements. Where terms cancel, the reference backend shows by how much.

    A matmul adds up terms that were rounded, so there a small element may be as far off as the reference's worst.
    """
    exact = cpu_step(op, oracle(op), arguments, grad_output, torch.float64)
    with tk.configure(backend="reference", check=False):
        yardsticks = op.step(op.function, arguments, grad_output)
    for got, wanted, yardstick in zip(actual, exact, yardsticks, strict=True):
        info, wide_eps = torch.finfo(got.dtype), torch.finfo(acc_dtype(got.dtype)).eps
        rounding = (info.eps + 64 * wide_eps) * wanted.abs() + info.smallest_normal * info.eps
        errors = (yardstick.double() - wanted).abs()
        seen = max(4 * (errors - rounding).max(), errors.max() if has_matmul(op) else 0)
        assert ((got.double() - wanted).abs() <= rounding + max(seen, 8 * wide_eps * wanted.abs().max())).all()


def assert_right_when_compiled(call, dtype, mode, change=lambda arguments: arguments):
    op, arguments = call.op, change(call.arguments(dtype))
    grad_output = grad_output_for(op, arguments)
    steps = [lambda given: op.step(op.function, given, grad_output)]
    steps += [lambda given: op.fused(**given, grad_output=grad_output)] if op.fused else []
    for each in steps:
        with emulating(mode) as reports:
            actual = each(arguments)
        assert reports
        assert_accurate(op, arguments, grad_output, actual, approximate=True)
        if op.differentiable:
            assert_no_element_is_far(op, arguments, grad_output, actual)
        if call.may_be_in_place:
            spare = change(call.arguments(dtype))
            with emulating(mode):
                value, _ = each(spare | {"inplace": True})
            assert_accurate(op, arguments, grad_output, (value, spare[op.primary]), approximate=True)


@pytest.mark.parametrize(("call", "dtype", "mode"), CALLS)
def test_compiled_code_is_right_and_has_no_hazard(call, dtype, mode):
    assert_right_when_compiled(call, dtype, mode)


# The catalog's cases pass only tensors, and so no `TopKTeacher`.
TOP_K_KERNELS = {"remainder_pass", "remainder_gaps", "gap_grads"}


@pytest.mark.versions
def test_a_top_k_teacher():
    log_probs, indices = normal(3, 3001, seed=1).log_softmax(-1).topk(5)
    leaves, teacher = {"input": 2 * normal(3, 3001)}, tk.TopKTeacher(indices, log_probs)
    with emulating("mixed") as reports:
        actual = step(tk.distill_loss, leaves, teacher=teacher)
    assert {report.kernel.name for report in reports} > TOP_K_KERNELS
    assert_close(actual, exactly(leaves, teacher, None), ulps=16)


def test_the_calls_of_each_stack_reach_every_kernel():
    modules = [
        importlib.import_module(module.name)
        for package in ("tkernels.ops", "tkernels.templates", "tkernels.blocks")
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    ]
    values = [value for module in modules for value in vars(module).values()]
    specs = [getattr(value, "spec", value) for value in values if isinstance(value, Elementwise | RowSpec | RowLoss)]
    values += [x for spec in specs for x in vars(spec.triton_backend).values()]
    defined = {value.name for value in values if isinstance(value, Kernel)}
    on_both = [each.values for each in CALLS if pytest.mark.versions in each.marks]
    reached = {x.kernel.name for call, dtype, _ in on_both for _, x in launches_of(call.op, call.arguments(dtype))}
    # Whole rows of a KL go through `distill_loss`.
    assert reached | TOP_K_KERNELS == defined - {"distill_kl_rows", "distill_kl_backward"}


def with_labels_at_the_ends(arguments):
    """Half of the classes are also masked out, and a row is ignored."""
    logits, target = arguments["input"], arguments["target"]
    target[0], target[1], target[2:] = 0, -100, logits.shape[1] - 1
    logits[:, 1 : logits.shape[1] // 2] = -math.inf
    return arguments


def with_a_saturated_cap(arguments):
    return arguments | {"input": 1400 * arguments["input"], "softcap": 47.0}


def with_fractions(arguments):
    """Coordinates whose areas round, so that a product fused with a sum would change the matches."""
    return arguments | {name: arguments[name] * 1.37 + 0.1 for name in ("anchors", "boxes")}


def as_drawn(arguments):
    """One positive, so that no other's error evens out that of its decoded size."""
    return arguments


@pytest.mark.parametrize("mode", WORST_CASES)
@pytest.mark.parametrize(
    ("name", "case", "shape", "change"),
    [
        ("cross_entropy", "rows", (3, 50257), with_labels_at_the_ends),
        ("cross_entropy", "rows", (4, 300), with_a_saturated_cap),
        ("match_boxes", "low quality", (3, 2500), with_fractions),
        ("retinanet_loss", "giou", (1, 3, 501), as_drawn),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_input_that_approximate_instructions_could_spoil(name, case, shape, change, mode):
    assert_right_when_compiled(Call(OPS[name], case, shape), torch.float32, mode, change)
