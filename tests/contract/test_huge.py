"""Offsets and element counts past 2^31. Pages that are never touched cost no memory."""

import math

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

import tkernels as tk
from tests.support import assert_step_accurate, each_case, grad_output_for, map_tensors, plainest
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import executing_with
from tkernels.launcher.interpreter.run import interpret
from tkernels.offline.accesses import Trace


def far_apart(near, axis):
    # A stride of 2^31 or more would arrive as a 64-bit integer and hide a 32-bit product.
    strides = list(near.stride())
    strides[axis] = 2**31 // max(near.shape[axis] - 1, 2) + near.numel()
    return torch.empty_strided(near.shape, strides, dtype=near.dtype, device=near.device).copy_(near)


def has_other_tensors(op):
    return sum(map(torch.is_tensor, plainest(op).make(Sampler(torch.float32, "meta"), plainest(op).shape).values())) > 1


def tiny(backend, case):
    return backend.arguments(case, torch.bfloat16, tuple(min(size, 3) for size in case.shape))


@pytest.mark.parametrize("axis", [0, -1])
@each_case()
def test_offsets_past_2_to_the_31(kernels, op, case, axis):
    arguments = tiny(kernels, case)
    assert_step_accurate(kernels, op, {**arguments, op.primary: far_apart(arguments[op.primary], axis)})


@pytest.mark.parametrize("axis", [0, -1])
@each_case(has_other_tensors)
def test_offsets_past_2_to_the_31_in_every_other_argument(interpreted, op, case, axis):
    """In the narrowest types, since each takes gigabytes of address space."""
    arguments = tiny(interpreted, case)
    for name, value in arguments.items():
        if torch.is_tensor(value) and value.ndim and name != op.primary:
            narrow = (
                torch.bfloat16 if value.is_floating_point() else torch.bool if value.dtype == torch.bool else torch.int8
            )
            arguments[name] = far_apart(value.to(narrow), axis)
    actual = interpreted.run(
        op.step, op.function, arguments, grad_output := grad_output_for(op, tiny(interpreted, case))
    )
    dense = map_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format), arguments)
    torch.testing.assert_close(actual, op.step(op.function, dense, grad_output))


@pytest.fixture
def last_programs(interpreted, monkeypatch):
    """Run only the programs that reach the end of the data, and check their accesses."""

    def scalar(value):
        return interpreter.TensorHandle(np.array([value], np.int32), tl.int32)

    def execute(launch):
        grid = launch.plan.grid
        part = (min(grid[0], 2), *grid[1:])
        builder = interpreter.InterpreterBuilder
        monkeypatch.setattr(builder, "create_get_num_programs", lambda self, axis: scalar(grid[axis]))
        monkeypatch.setattr(
            builder,
            "create_get_program_id",
            lambda self, axis: scalar(grid[axis] - part[axis] + self.grid_idx[axis]),
        )
        with Trace(launch.kernel.name, launch.tensors).watching():
            interpret(launch.kernel.function, part, launch.keywords)

    with executing_with(execute):
        yield


def huge(shape, dtype, tail):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1)[-(2**14) :] = tail
    return tensor


@pytest.mark.usefixtures("last_programs")
@pytest.mark.parametrize("count", [2**31 - 1, 2**31 + 37])
def test_hinge_reaches_its_last_element(count):
    scores, labels = huge(count, torch.bfloat16, 0.5), huge(count, torch.bool, True)
    _, grad = tk.fused.hinge_loss(scores, labels, reduction="sum", grad_output=3.0)
    assert grad[-100:].eq(-3).all()


@pytest.mark.usefixtures("last_programs")
@pytest.mark.parametrize("count", [2**31 - 1, 2**31 + 37])
def test_gamma_reaches_its_last_element(count):
    x = huge(count, torch.bfloat16, 2.0)
    value, _, grad = tk.fused.gammaincc(1, x)
    torch.testing.assert_close(value[-100:], (-x[-100:]).exp())
    torch.testing.assert_close(grad[-100:], -value[-100:])


@pytest.mark.usefixtures("last_programs")
def test_mean_reaches_its_last_row():
    means, grad = tk.fused.mean(huge((2**19 + 3, 4099), torch.bfloat16, 2.0), dim=1, grad_output=4099.0)
    assert means[-1] == 2
    assert grad[-1].eq(1).all()


@pytest.mark.usefixtures("last_programs")
def test_nll_reaches_its_last_row():
    rows, classes = 2**19 + 3, 4099
    input, labels = huge((rows, classes), torch.bfloat16, -2.0), torch.full((rows,), classes - 1)
    losses, grad = tk.fused.nll_loss(input, labels, reduction="none")
    assert losses[-1] == 2
    assert grad[-1].tolist() == [0] * (classes - 1) + [-1]


@pytest.mark.usefixtures("last_programs")
def test_target_assign_reaches_its_last_image():
    images, priors, width = 2**21 + 3, 17, 61
    assert math.prod((images, priors, width)) > 2**31
    table = torch.full((1, 1, width), 7, dtype=torch.int8).expand(images, 1, width)
    matches = torch.zeros((), dtype=torch.int32).expand(images, priors)
    out, weight = tk.target_assign(table, matches, torch.arange(images + 1))
    assert out[-1].eq(7).all()
    assert weight[-1].eq(1).all()
