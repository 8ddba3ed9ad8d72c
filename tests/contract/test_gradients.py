"""Any upstream gradient, backward more than once, and the fused variants."""

import pytest
import torch

import tkernels as tk
from tests.support import (
    assert_accurate,
    each_case,
    each_op,
    eager_value,
    filled_like_value,
    grad_output_for,
    has_matmul,
    has_own_host_code,
    is_detection,
    plainest,
    rotation,
)


def differentiable(op):
    return op.differentiable


def backward(backend, op, *args, **kwargs):
    """Under the meter, unless it is only matrix products, and so has no kernel to meter."""
    return torch.autograd.grad(*args, **kwargs) if has_matmul(op) else backend.run(torch.autograd.grad, *args, **kwargs)


def with_leaves(op, arguments):
    return [arguments[name].requires_grad_() for name in op.differentiable]


@each_case(differentiable)
def test_expanded_upstream(backend, op, case):
    arguments = backend.arguments(case)
    grad_output = filled_like_value(op, arguments, -2.5)
    assert_accurate(op, arguments, grad_output, backend.run(op.step, op.function, arguments, grad_output))


@each_op(lambda op: op.fused)
def test_float16_loss_scale_neither_overflows_nor_underflows(backend, op):
    arguments = backend.arguments(plainest(op), torch.float16)
    # A value that is not yet a scalar gets its share of a scaled mean.
    share = 65536.0 / eager_value(op, arguments).numel()
    scale = filled_like_value(op, arguments, share)
    value, *grads = backend.run(op.fused, **arguments, grad_output=share)
    assert_accurate(op, arguments, scale, (value, *grads))
    # Autograd rounds the upstream gradient to the value's type, and 65536 is past float16's range.
    if value.dtype == torch.float32:
        assert_accurate(op, arguments, scale, backend.run(op.step, op.function, arguments, scale))


@each_case(differentiable, ci=has_own_host_code)
def test_second_backward_gives_the_same_gradient(backend, op, case):
    arguments = backend.arguments(case)
    grad_output = grad_output_for(op, arguments)
    leaves = with_leaves(op, arguments)
    value = op.function(**arguments)
    first, second = (backward(backend, op, value, leaves, grad_output, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@each_op(differentiable, ci=has_own_host_code)
def test_double_backward_raises_and_names_the_way_out(kernels, op):
    arguments = kernels.arguments(plainest(op))
    leaves = with_leaves(op, arguments)
    with pytest.raises(RuntimeError, match=r"no double backward.*backend='reference'"):
        torch.autograd.grad(op.function(**arguments), leaves, grad_output_for(op, arguments), create_graph=True)


@pytest.mark.slow
@each_case(differentiable)
def test_double_backward_of_the_reference_is_right(interpreted, op, case):
    arguments = interpreted.arguments(case, torch.float64, tuple(min(size, 3) for size in case.shape))
    if arguments.get("kind") == "ciou" or arguments.get("class_loss") == "varifocal":
        pytest.skip("finite differences would move a factor that is held constant; its own tests compare with torch")
    leaves = with_leaves(op, arguments)
    with tk.configure(backend="reference"):
        assert torch.autograd.gradgradcheck(
            lambda *values: op.function(**{**arguments, **dict(zip(op.differentiable, values, strict=True))}),
            leaves,
            fast_mode=sum(leaf.numel() for leaf in leaves) > 27,
        )


@each_op(lambda op: op.differentiable and not has_matmul(op), ci=has_own_host_code)
def test_backward_uses_the_backend_of_its_forward(backend, op):
    arguments = backend.arguments(plainest(op))
    leaves = with_leaves(op, arguments)
    value = op.function(**arguments)
    with tk.configure(backend="triton" if backend.name == "reference" else "reference"):
        (grad, *_) = backward(backend, op, value, leaves, torch.ones_like(value))
    assert grad.any()


@each_case(differentiable)
def test_the_backends_agree_on_which_other_arguments_get_a_gradient(kernels, op, case):
    arguments = kernels.arguments(case, shape=tuple(min(size, 3) for size in case.shape))

    def outcome(backend, name):
        leaf = arguments[name].detach().requires_grad_()
        try:
            with tk.configure(backend=backend):
                value = op.function(**{**arguments, name: leaf})
        except ValueError as refusal:
            return str(refusal)
        return value.requires_grad and torch.autograd.grad(value.sum(), leaf, allow_unused=True)[0] is not None

    floats = [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    others = [name for name in floats if name not in op.differentiable]
    assert [outcome("triton", name) for name in others] == [outcome("reference", name) for name in others]


@each_op(differentiable, ci=has_own_host_code)
def test_value_may_be_changed_in_place(backend, op):
    arguments = backend.arguments(plainest(op))
    expected = op.step(op.function, arguments, filled_like_value(op, arguments, 0.25))[1:]
    leaves = with_leaves(op, arguments)
    value = op.function(**arguments)
    value /= 4
    actual = backward(backend, op, value, leaves, torch.ones_like(value))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_op(lambda op: op.differentiable and not has_matmul(op))
def test_no_gradient_is_paid_for_unless_required(kernels, op):
    arguments = kernels.arguments(plainest(op))
    allowed = eager_value(op, arguments).nbytes + arguments[op.differentiable[0]].numel() / 10
    if is_detection(op):
        # Mining needs three floats and a flag for each anchor, which is less than the smaller gradient.
        allowed = arguments[op.differentiable[1]].nbytes
    assert not kernels.run(op.function, **arguments).requires_grad
    assert kernels.meter.peak_bytes < allowed
    with_leaves(op, arguments)
    with torch.no_grad():
        assert not kernels.run(op.function, **arguments).requires_grad
    assert kernels.meter.peak_bytes < allowed


@rotation(
    "kind",
    {kind: kind for kind in ("number", "scalar", "per element")},
    where=lambda op: op.fused,
    first_meets_all=True,
)
def test_fused_gives_value_and_gradient_outside_autograd(backend, op, case, kind):
    arguments = backend.arguments(case, torch.float64 if kind == "number" else torch.float32)
    each = grad_output_for(op, arguments)
    grad_output = {"number": -0.1, "scalar": backend.tensor(1.5), "per element": each}[kind]
    with_leaves(op, arguments)
    actual = backend.run(op.fused, **arguments, grad_output=grad_output)
    assert not any(result.requires_grad for result in actual)
    assert_accurate(op, arguments, torch.zeros_like(each) + grad_output, actual)


@each_case(lambda op: op.fused, ci=has_own_host_code)
def test_fused_works_in_inference_mode(backend, op, case):
    with torch.inference_mode():
        actual = op.fused(**backend.arguments(case))
    arguments = backend.arguments(case)
    assert_accurate(op, arguments, filled_like_value(op, arguments, 1.0), actual)
