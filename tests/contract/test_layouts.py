"""Any layout and any size, read in place."""

import math

import torch

from tests.support import (
    assert_step_accurate,
    cpu_step,
    each_case,
    each_op,
    filled_like_value,
    grad_output_for,
    has_matmul,
    is_detection,
    is_loss,
    is_per_token,
    map_tensors,
    oracle,
    plainest,
    rotation,
)


def restride(tensor, order=None, step=1, padding=0, offset=0):
    """The same values, with the axes in `order` from outermost to innermost, and poison in the gaps."""
    strides, extent = [0] * tensor.ndim, step
    for axis in reversed(range(tensor.ndim) if order is None else order):
        strides[axis] = extent
        extent *= tensor.shape[axis] + padding
    poison = math.nan if tensor.is_floating_point() else 99
    return tensor.new_full((offset + extent,), poison).as_strided(tensor.shape, strides, offset).copy_(tensor)


LAYOUTS = {
    "transposed": lambda x: restride(x, order=range(x.ndim)[::-1]),
    "channels last": lambda x: restride(x, order=sorted(range(x.ndim), key=lambda axis: axis == 1)),
    "every other": lambda x: restride(x, step=2),
    "sliced": lambda x: restride(x, padding=1),
    "misaligned": lambda x: restride(x, offset=1),
}


def combines_values(op, torch_ops):
    return is_per_token(op) and set(torch_ops) <= {"sub", "neg", "sum"}


def assert_read_in_place(backend, op):
    # The case of a detection loss adds its two or three terms.
    allowed = (["add"], ["add", "add"]) if is_detection(op) and op.differentiable else ([],)
    torch_ops = [event.name for event in backend.meter.events if not event.is_kernel]
    # cuBLAS has its own rules for the operands of a product.
    assert backend.name == "reference" or has_matmul(op) or torch_ops in allowed or combines_values(op, torch_ops)


@rotation("layout", LAYOUTS, first_meets_all=True)
def test_strided_arguments(backend, op, case, layout):
    arguments = map_tensors(layout, backend.arguments(case))
    assert_step_accurate(backend, op, arguments)
    assert_read_in_place(backend, op)


@each_case()
def test_expanded_input(backend, op, case):
    arguments = backend.arguments(case)
    arguments[op.primary] = arguments[op.primary][:1].expand_as(arguments[op.primary])
    assert_step_accurate(backend, op, arguments)
    assert_read_in_place(backend, op)


@each_op(lambda op: op.differentiable)
def test_gradient_has_a_dense_inputs_memory_order(kernels, op):
    arguments = map_tensors(LAYOUTS["transposed"], kernels.arguments(plainest(op)))
    _, *grads = kernels.run(op.step, op.function, arguments, filled_like_value(op, arguments, 1.0))
    assert [grad.stride() for grad in grads] == [arguments[name].stride() for name in op.differentiable]


@each_case()
def test_every_axis_of_size_one(backend, op, case):
    assert_step_accurate(backend, op, backend.arguments(case, shape=(1,) * len(case.shape)))


@each_op(lambda op: 0 in op.ranks)
def test_zero_dimensional(backend, op):
    assert_step_accurate(backend, op, backend.arguments(plainest(op), shape=()))


@each_case()
def test_empty_batch_launches_no_kernel(backend, op, case):
    arguments = backend.arguments(case, shape=(0, *case.shape[1:]))
    grad_output = grad_output_for(op, arguments)
    actual = op.step(op.function, arguments, grad_output)
    exact = cpu_step(op, oracle(op), arguments, grad_output, torch.float32)
    expected = tuple(
        tensor.to(backend.device, torch.float32 if tensor.is_floating_point() else None) for tensor in exact
    )
    if is_loss(op):
        expected = tuple(tensor.nan_to_num(0) for tensor in expected)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    backend.run(op.step, op.function, arguments, grad_output)
    # A tensor normalizer is checked all the same.
    assert backend.meter.kernel_launches <= torch.is_tensor(arguments.get("normalizer"))
