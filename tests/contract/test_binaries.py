"""What interprets must also compile, without spills and with wide accesses."""

import itertools
import math
import re

import pytest
import torch

from tests.offline import toys
from tests.support import (
    DTYPES,
    all_cases,
    assert_step_accurate,
    cases_in_turn,
    each_op,
    has_matmul,
    is_original,
    is_sample,
    leads_family,
    name_of,
    plainest,
    tier,
)
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.choose import override
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import TARGETS, compile_launch
from tkernels.perf.steps import launches_of

BOTH = ["loads", "stores"]


def launches(op, case, dtype, shape):
    return [launch for _, launch in launches_of(op, case.make(Sampler(dtype, "meta"), shape))]


def large(case):
    """Odd, and enough for many programs."""
    return (2**22 // math.prod(case.shape[1:]) | 1, *case.shape[1:])


def has_own_kernels(op):
    return is_original(op) and not has_matmul(op)


def takes_any_size(op):
    return has_own_kernels(op) and "solver" not in op.traits


def assert_compiles(launch, target):
    binary = compile_launch(launch, target)
    assert binary.registers > 0
    if target == "sm_90":
        assert binary.spill_bytes == 0
        # A CPU adds in one order whatever the kernel does, so only the code can show that a GPU's bits would vary.
        assert float_atomics(binary.text("ptx")) == []


def worth_compiling(found, op, target):
    """A head launches a kernel for tiles of many sizes. Spills depend on those, and are looked for on sm_90 alone."""
    if target == "sm_90" or not has_matmul(op):
        return found
    return {(x.kernel, *(value is None for value in x.arguments.values())): x for x in found}.values()


def float_atomics(ptx):
    return re.findall(r"\b(?:atom|red)\.[\w.:]*\.b?f(?:16|32|64)\w*", ptx)


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [*DTYPES, torch.int32], ids=name_of)
def test_float_atomics_are_found_and_integer_ones_are_not(dtype):
    with recording() as found:
        toys.launch(toys.add_atomically, values=torch.empty(1024, dtype=dtype), COUNT=1024)
    assert bool(float_atomics(compile_launch(found[0], "sm_90").text("ptx"))) == dtype.is_floating_point


def targets_and_types():
    """In CI a case compiles for sm_90 in one type.

    An op's later cases are left to the emulator, which compiles them too, on the oldest stack and for a linear head.
    """
    for turn, op, case, title, first in cases_in_turn():
        for target, (index, dtype) in itertools.product(TARGETS, enumerate(DTYPES)):
            in_ci = target == "sm_90" and index == turn % len(DTYPES) and (first or not has_matmul(op))
            marks = tier(quick=first and is_sample(op), ci=in_ci, versions=first)
            yield pytest.param(op, case, target, dtype, marks=marks, id=f"{title}-{target}-{name_of(dtype)}")


@pytest.mark.parametrize(("op", "case", "target", "dtype"), list(targets_and_types()))
def test_every_variant_compiles(op, case, target, dtype):
    for launch in worth_compiling(launches(op, case, dtype, large(case)), op, target):
        assert_compiles(launch, target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "dtype"),
    [(["sm_75"], torch.float16), (["gfx942"], torch.float32), (["sm_80", "sm_89", "sm_100"], torch.float32)],
    ids=str,
)
def test_every_kernel_meets_the_oldest_target_amds_and_one_of_the_rest(targets, dtype):
    met = set()
    for op, case, _, _ in all_cases():
        for launch in launches(op, case, dtype, large(case)):
            if launch.kernel not in met:
                met.add(launch.kernel)
                assert_compiles(launch, targets[len(met) % len(targets)])


@pytest.mark.parametrize(
    ("op", "case", "target"),
    [
        pytest.param(
            op,
            case,
            target,
            marks=tier(quick=is_sample(op), ci=target == "sm_90" and first and is_original(op), versions=is_sample(op)),
            id=f"{title}-{target}",
        )
        for op, case, title, first in all_cases()
        for target in TARGETS
    ],
)
def test_sizes_and_strides_of_one_compile(op, case, target):
    """Triton turns an argument of 1 into a constant, which lacks a tensor's methods."""
    for launch in launches(op, case, torch.float32, (1,) * len(case.shape)):
        assert_compiles(launch, target)


@each_op(takes_any_size, quick=is_sample, ci=leads_family, versions=is_sample)
def test_sizes_past_2_to_the_31_compile(op):
    case = plainest(op)
    for launch in launches(op, case, torch.bfloat16, (3, 2**31 + 1, *case.shape[2:])):
        assert_compiles(launch, "sm_90")


@each_op(has_own_kernels, quick=is_sample, ci=leads_family, versions=is_sample)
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


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("name", "case", "dtype", "shape", "kernel", "bulk"),
    [
        ("hinge_loss", "float labels", torch.float32, (2**26 + 1,), "hinge_loss", BOTH),
        ("hinge_loss", "float labels", torch.float32, (4100,), "hinge_loss", BOTH),
        ("hinge_loss", "bool labels", torch.bfloat16, (1000003,), "hinge_loss", BOTH),
        ("hinge_loss", "float labels", torch.float32, (1000003,), "from_byte_grads", BOTH),
        ("gammaincc", "mixed", torch.float32, (11, 100003), "gamma_from_local_grads", BOTH),
        ("mean", "whole", torch.float32, (2**26 + 1,), "row_means", BOTH),
        ("mean", "last axis", torch.bfloat16, (4097, 50257), "row_means", BOTH),
        ("mean", "first axis", torch.float32, (65537, 1000), "row_means", BOTH),
        ("nll_loss", "rows", torch.float32, (65537, 1000), "nll_backward", ["stores"]),
        ("nll_loss", "rows", torch.bfloat16, (4097, 50257), "nll_backward", ["stores"]),
        ("nll_loss", "weighted", torch.float32, (33, 21, 14, 14), "nll_backward", ["stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 50257), "cross_entropy_rows", BOTH),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 50257), "cross_entropy_backward", ["stores"]),
        ("cross_entropy", "rows", torch.bfloat16, (4097, 30522), "cross_entropy_rows", BOTH),
        ("cross_entropy", "rows", torch.bfloat16, (9, 262144), "cross_entropy_parts", ["loads"]),
        ("binary_cross_entropy_with_logits", "probabilities", torch.float32, (1000003,), "binary_cross_entropy", BOTH),
        ("sigmoid_focal_loss", "labels", torch.float32, (120087, 91), "sigmoid_focal_loss", BOTH),
        ("box_iou_loss", "ciou", torch.float32, (1000003,), "box_iou_loss", BOTH),
        ("box_iou_loss", "giou", torch.bfloat16, (1000003,), "box_iou_loss", BOTH),
        ("multi_margin_loss", "sum", torch.float32, (65537, 1001), "multi_margin_sum_rows", BOTH),
        ("multi_margin_loss", "max", torch.float32, (65537, 1001), "multi_margin_max_backward", ["stores"]),
        ("target_assign", "shared rows", torch.float32, (33, 8733, 4), "assign_matches", BOTH),
        ("target_assign", "labels", torch.float32, (33, 8733, 1), "assign_matches", ["stores"]),
    ],
    ids=str,
)
def test_bulk_traffic_is_128_bits_wide_at_odd_sizes(name, case, dtype, shape, kernel, bulk):
    op = OPS[name]
    found = [x for x in launches(op, op.cases[case], dtype, shape) if x.kernel.name == kernel]
    # The last of them is the fused or backward one. A second pass over partial sums is no bulk.
    launch = [x for x in found if x.min_bytes >= math.prod(shape)][-1]
    binary = compile_launch(launch, "sm_90")
    assert binary.spill_bytes == 0
    for direction in bulk:
        widths = getattr(binary, direction)
        # Ragged ends and scalars are narrow, in code that runs once per row or per launch.
        assert 128 * widths[128] >= sum(bits * count for bits, count in widths.items() if bits < 128)
        assert widths[128] > 0


@pytest.mark.versions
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


def first_users():
    """Each kernel, with the first case that launches it."""
    users = {}
    for op, case, _, _ in all_cases(has_own_kernels):
        for launch in launches(op, case, torch.float32, case.shape):
            users.setdefault(launch.kernel, (op, case))
    return users


def ends_of(space):
    """For each parameter, a configuration in which it is least, and one in which it is greatest."""
    names = space[0].all_kwargs()
    return [pick(space, key=lambda config: config.all_kwargs().get(name, 0)) for name in names for pick in (min, max)]


def configurations():
    """CI runs the ends of each space, and compiles its last configuration. A sweep checks each before it stores one.

    Of a template's later losses it takes only the one that it compiles.
    """
    first_kernels = {}
    for kernel, (op, case) in first_users().items():
        space = kernel.tiling.space
        ends = ends_of(space) if first_kernels.setdefault(kernel.function.fn, kernel) is kernel else []
        for index, config in enumerate(reversed(space)):
            for compiles in {index == 0, True}:
                title = f"{op.name}: {kernel.name}-{index}-{'compiled' if compiles else 'run'}"
                marks = tier(quick=False, ci=index == 0 or (not compiles and config in ends))
                yield pytest.param(kernel, op, case, config, compiles, id=title, marks=marks)


@pytest.mark.parametrize(("kernel", "op", "case", "config", "compiles"), list(configurations()))
def test_every_configuration_of_each_search_space_is_right(kernels, kernel, op, case, config, compiles):
    # A few steps along a row show as much as the thousands that a narrow tile would take.
    shape = (*case.shape[:-1], min(case.shape[-1], 4 * config.kwargs.get("COLUMNS", math.inf) + 3))
    with override(kernel, config):
        assert_step_accurate(kernels, op, kernels.arguments(case, shape=shape))
        found = [x for x in launches(op, case, torch.float32, shape) if x.kernel is kernel]
    assert found[-1].plan.source == "override"
    if compiles:
        assert compile_launch(found[-1], "sm_90").registers > 0
