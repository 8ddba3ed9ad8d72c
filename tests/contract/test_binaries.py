"""What interprets must also compile, without spills and with wide accesses."""

import itertools
import math
import re

import pytest
import torch

from tests.support import (
    DTYPES,
    all_cases,
    assert_step_accurate,
    each_op,
    exhaustive_unless,
    is_costly,
    is_sample,
    name_of,
    plainest,
)
from tkernels.launcher.kernel import override
from tkernels.offline.compiler import TARGETS, compile_launch
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Sampler
from tkernels.perf.launches import launches_of


def launches(op, case, dtype, shape):
    return [launch for _, launch in launches_of(op, case.make(Sampler(dtype, "meta"), shape))]


def large(case):
    """Odd, and enough for many programs."""
    return (2**22 // math.prod(case.shape[1:]) | 1, *case.shape[1:])


def is_cheap(op):
    return not is_costly(op)


def has_own_kernels(op):
    """An op with no routine case is a variant of another, and one with a schedule borrows another's kernels."""
    return op.routine_cases != 0 and not op.schedule


def assert_compiles(launch, target):
    binary = compile_launch(launch, target)
    assert binary.registers > 0
    assert target != "sm_90" or binary.spill_bytes == 0


def targets_and_types():
    """Every case meets every target and every type, and all pairs of the two. Every run has sm_90.

    A costly op has sm_90, where spills are judged. Its routine cases meet the other targets in the exhaustive run.
    """
    for turn, (op, case, title, routine) in enumerate(all_cases()):
        for (row, target), (column, dtype) in itertools.product(enumerate(TARGETS), enumerate(DTYPES)):
            first_kind = (row + turn) % len(DTYPES) == column
            if not is_costly(op) or (first_kind and (routine or target == "sm_90")):
                marks = exhaustive_unless(first_kind and routine and (target == "sm_90" or is_sample(op)))
                yield pytest.param(op, case, target, dtype, marks=marks, id=f"{title}-{target}-{name_of(dtype)}")


@pytest.mark.parametrize(("op", "case", "target", "dtype"), list(targets_and_types()))
def test_every_variant_compiles(op, case, target, dtype):
    for launch in launches(op, case, dtype, large(case)):
        assert_compiles(launch, target)


@pytest.mark.parametrize(
    ("op", "case", "target"),
    [
        pytest.param(op, case, target, marks=exhaustive_unless(routine and target == "sm_90"), id=f"{title}-{target}")
        for op, case, title, routine in all_cases()
        for target in TARGETS
        if not is_costly(op) or (routine and target == "sm_90")
    ],
)
def test_sizes_and_strides_of_one_compile(op, case, target):
    """Triton turns an argument of 1 into a constant, which lacks a tensor's methods."""
    for launch in launches(op, case, torch.float32, (1,) * len(case.shape)):
        assert_compiles(launch, target)


@each_op(has_own_kernels, routine=is_cheap)
def test_sizes_past_2_to_the_31_compile(op):
    case = plainest(op)
    for launch in launches(op, case, torch.bfloat16, (3, 2**31 + 1, *case.shape[2:])):
        assert_compiles(launch, "sm_90")


@each_op(has_own_kernels, routine=is_cheap)
def test_transposed_and_sliced_arguments_compile(op):
    case = plainest(op)
    arguments = case.make(Sampler(torch.float32, "meta"), large(case))
    for name, value in arguments.items():
        if not torch.is_tensor(value):
            continue
        strides = [2 * math.prod(value.shape[:axis]) + axis for axis in range(value.ndim)]
        arguments[name] = value.new_empty_strided(value.shape, strides)
    for _, launch in launches_of(op, arguments):
        assert_compiles(launch, "sm_90")


@pytest.mark.parametrize(
    ("name", "case", "dtype", "shape", "kernel", "bulk"),
    [
        ("hinge_loss", "float labels", torch.float32, (2**26 + 1,), "hinge", ["loads", "stores"]),
        ("hinge_loss", "float labels", torch.float32, (4100,), "hinge", ["loads", "stores"]),
        ("hinge_loss", "bool labels", torch.bfloat16, (1000003,), "hinge", ["loads", "stores"]),
        ("hinge_loss", "float labels", torch.float32, (1000003,), "hinge_from_slopes", ["loads", "stores"]),
        ("gammaincc", "mixed", torch.float32, (11, 100003), "incomplete_gamma", ["loads", "stores"]),
        ("mean", "whole", torch.float32, (2**26 + 1,), "row_means", ["loads", "stores"]),
        ("mean", "last axis", torch.bfloat16, (4097, 50257), "row_means", ["loads", "stores"]),
        ("mean", "first axis", torch.float32, (65537, 1000), "row_means", ["loads", "stores"]),
        ("nll_loss", "rows", torch.float32, (65537, 1000), "nll_backward", ["stores"]),
        ("nll_loss", "rows", torch.bfloat16, (4097, 50257), "nll_backward", ["stores"]),
        ("nll_loss", "weighted", torch.float32, (33, 21, 14, 14), "nll_backward", ["stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 50257), "cross_entropy_rows", ["loads", "stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 50257), "cross_entropy_backward", ["stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 30522), "cross_entropy_rows", ["loads", "stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (9, 262144), "cross_entropy_shares", ["loads"]),
        ("target_assign", "shared rows", torch.float32, (33, 8733, 4), "assign_matches", ["loads", "stores"]),
        ("target_assign", "labels", torch.float32, (33, 8733, 1), "assign_matches", ["stores"]),
    ],
    ids=str,
)
def test_bulk_traffic_is_128_bits_wide_at_odd_sizes(name, case, dtype, shape, kernel, bulk):
    op = OPS[name]
    found = [x for x in launches(op, op.cases[case], dtype, shape) if x.kernel.name == kernel]
    # The last of them is the fused or backward one. A second pass over partial sums is no bulk.
    launch = [x for x in found if x.least_bytes >= math.prod(shape)][-1]
    binary = compile_launch(launch, "sm_90")
    assert binary.spill_bytes == 0
    for direction in bulk:
        widths = getattr(binary, direction)
        # Ragged ends and scalars are narrow, in code that runs once per row or per launch.
        assert 128 * widths[128] >= sum(bits * count for bits, count in widths.items() if bits < 128)
        assert widths[128] > 0


@pytest.mark.parametrize(
    ("name", "case", "shape"), [("mean", "first axis", (999, 1001)), ("nll_loss", "rows", (9, 21, 49, 49))]
)
def test_threads_follow_memory_even_where_no_vector_is_aligned(name, case, shape):
    op = OPS[name]
    backward = dict(launches_of(op, op.cases[case].make(Sampler(torch.float32, "meta"), shape)))["backward"]
    binary = compile_launch(backward, "sm_90")
    code = binary.text("ttgir")
    (layout,) = re.findall(r"tt\.store .*tensor<\d+x\d+x!tt.ptr<f32>, (#\w+)>", code)
    assert re.search(rf"{layout} = .*sizePerThread = \[1, 1\], threadsPerWarp = \[32, 1\]", code)
    assert set(binary.stores) == {32}


@pytest.mark.exhaustive
@each_op(has_own_kernels)
def test_every_configuration_of_each_search_space_is_right(kernels, op):
    seen = set()
    for case in op.cases.values():
        for kernel in {launch.kernel for launch in launches(op, case, torch.float32, case.shape)} - seen:
            seen.add(kernel)
            for config in kernel.schedule.space:
                # A few steps along a row show as much as the thousands that a narrow tile would take.
                shape = (*case.shape[:-1], min(case.shape[-1], 4 * config.kwargs.get("COLUMNS", math.inf) + 3))
                with override(kernel, config):
                    assert_step_accurate(kernels, op, kernels.arguments(case, shape=shape))
                    found = [x for x in launches(op, case, torch.float32, shape) if x.kernel is kernel]
                assert found[-1].plan.source == "override"
                assert compile_launch(found[-1], "sm_90").registers > 0
