"""Tensors that are more than their memory, and the modes that training code runs under."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests.support import each_op, has_normalizer, is_sample, plainest


def first_name(arguments):
    return next(iter(arguments))


def lazily_negated(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@each_op()
def test_a_lazily_negated_input_and_upstream(backend, op):
    arguments, upstream = backend.arguments(plainest(op)), None
    name = first_name(arguments)
    if op.differentiable:
        upstream = torch.full_like(op.function(**arguments), 2.0)
    expected = op.step(op.function, arguments, upstream)
    lazy = {**arguments, name: lazily_negated(arguments[name])}
    torch.testing.assert_close(
        op.step(op.function, lazy, None if upstream is None else lazily_negated(upstream)), expected
    )


@each_op(lambda op: op.differentiable)
def test_an_upstream_of_lazy_zeros(backend, op):
    arguments = backend.arguments(plainest(op))
    leaf = arguments[op.differentiable[0]].requires_grad_()
    (grad,) = torch.autograd.grad(op.function(**arguments).sgn().sum(), leaf)
    assert not grad.any()


@each_op(has_normalizer)
def test_a_normalizer_that_wraps_other_tensors(backend, op):
    """As the result of a functional all_reduce does."""
    arguments = backend.arguments(plainest(op))
    value = op.function(**arguments, normalizer=TwoTensor(backend.tensor(2.0), backend.tensor(4.0)))
    total = op.function(**arguments, reduction="sum")
    torch.testing.assert_close((value.a, value.b), (total / 2, total / 4))


@each_op(lambda op: op.fused)
def test_under_activation_checkpointing(backend, op):
    arguments = backend.arguments(plainest(op))
    expected = op.fused(**arguments)
    torch.testing.assert_close(checkpoint(op.fused, use_reentrant=False, **arguments), expected)
    upstream = torch.ones_like(expected[0])
    actual = op.step(lambda **given: checkpoint(op.function, use_reentrant=False, **given), arguments, upstream)
    torch.testing.assert_close(actual, expected)


@pytest.fixture
def default_float64():
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@each_op()
def test_the_default_type_and_device_change_nothing(backend, op, default_float64):
    arguments = backend.arguments(plainest(op))
    expected = op.function(**arguments)
    default_float64()
    with torch.device("meta"):
        actual = op.function(**arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_op(lambda op: op.fused, quick=is_sample)
def test_a_grad_output_that_follows_the_batch_needs_no_new_graph(backend, op):
    def step(arguments):
        return op.fused(**arguments, grad_output=1 / len(arguments[first_name(arguments)]))

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((5, "default"), (6, "fail_on_recompile")):
        arguments = backend.arguments(plainest(op), shape=(rows, *[9] * (len(plainest(op).shape) - 1)))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(arguments), step(arguments))
