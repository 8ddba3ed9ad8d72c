"""Tensors that are more than their memory, and the modes that training code runs under."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tkernels as tk
from tests.support import (
    each_case,
    each_op,
    grad_output_for,
    has_matmul,
    has_normalizer,
    has_own_host_code,
    is_detection,
    is_sample,
    leads_template,
    plainest,
)
from tkernels.catalog.spec import Sampler


def first_name(arguments):
    return next(iter(arguments))


def lazily_negated(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


@each_op(quick=is_sample, ci=has_own_host_code)
def test_a_lazily_negated_input_and_upstream(backend, op):
    arguments, grad_output = backend.arguments(plainest(op)), None
    name = first_name(arguments)
    if op.differentiable:
        grad_output = torch.full_like(op.function(**arguments), 2.0)
    expected = op.step(op.function, arguments, grad_output)
    lazy = {**arguments, name: lazily_negated(arguments[name])}
    torch.testing.assert_close(
        op.step(op.function, lazy, None if grad_output is None else lazily_negated(grad_output)), expected
    )


@each_op(lambda op: op.differentiable, ci=has_own_host_code)
def test_an_upstream_of_lazy_zeros(backend, op):
    arguments = backend.arguments(plainest(op))
    leaf = arguments[op.differentiable[0]].requires_grad_()
    (grad,) = torch.autograd.grad(op.function(**arguments).sgn().sum(), leaf)
    assert not grad.any()


@each_op(has_normalizer, quick=is_sample, ci=has_own_host_code)
def test_a_normalizer_that_wraps_other_tensors(backend, op):
    """As the result of a functional all_reduce does."""
    arguments = backend.arguments(plainest(op))
    value = op.function(**arguments, normalizer=TwoTensor(backend.tensor(2.0), backend.tensor(4.0)))
    total = op.function(**arguments, reduction="sum")
    torch.testing.assert_close((value.a, value.b), (total / 2, total / 4))


@each_op(lambda op: op.fused, quick=is_sample, ci=has_own_host_code)
def test_under_activation_checkpointing(backend, op):
    arguments = backend.arguments(plainest(op))
    expected = op.fused(**arguments)
    torch.testing.assert_close(checkpoint(op.fused, use_reentrant=False, **arguments), expected)
    grad_output = torch.ones_like(expected[0])
    actual = op.step(lambda **given: checkpoint(op.function, use_reentrant=False, **given), arguments, grad_output)
    torch.testing.assert_close(actual, expected)


@each_op(lambda op: op.differentiable, versions=is_sample, quick=is_sample, ci=has_own_host_code)
def test_a_checkpoint_recomputes_with_the_settings_of_its_forward(backend, op):
    arguments = backend.arguments(plainest(op))
    grad_output = grad_output_for(op, arguments)
    own, other = ("reference", "triton")[:: 1 if backend.name == "reference" else -1]

    def checkpointed(**given):
        with tk.configure(backend=own, check=False):
            return checkpoint(op.function, use_reentrant=False, **given)

    expected = op.step(op.function, arguments, grad_output)
    with tk.configure(backend=other, check=True):
        torch.testing.assert_close(op.step(checkpointed, arguments, grad_output), expected, rtol=0, atol=0)


@each_op()
def test_torch_func_on_the_kernels_names_the_way_out(kernels, op):
    arguments = kernels.arguments(plainest(op))
    for function in filter(None, [op.function, op.fused]):
        with pytest.raises(RuntimeError, match=r"torch\.func.*backend='reference'"):
            torch.func.vmap(lambda x, f=function: f(**{**arguments, op.primary: x}))(arguments[op.primary][None])


@each_case(lambda op: op.differentiable and not has_matmul(op))
def test_the_reference_gives_gradients_for_each_sample_under_torch_func(op, case):
    """With checks on, as they are for a CPU user, and with every tensor batched."""
    arguments = case.make(Sampler(torch.float64, "cpu"), tuple(min(size, 5) for size in case.shape))
    name, grad_output = op.differentiable[0], grad_output_for(op, arguments)
    batched = [name] if is_detection(op) else [key for key, x in arguments.items() if torch.is_tensor(x)]

    def loss(leaf, others):
        return (op.function(**{**arguments, **others, name: leaf}) * grad_output).sum()

    twice = {key: torch.stack([arguments[key]] * 2) for key in batched}
    grads = torch.func.vmap(torch.func.grad(loss))(twice.pop(name), twice)
    torch.testing.assert_close(grads[1], op.step(op.function, arguments, grad_output)[1])


def test_a_bad_label_is_found_under_vmap():
    with pytest.raises(IndexError, match="target holds a bad value in a batch of vmap, but a label is from 0"):
        torch.func.vmap(tk.nll_loss)(torch.zeros(2, 3), torch.tensor([0, 3]))


@pytest.fixture
def default_float64():
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@each_op(ci=has_own_host_code)
def test_the_default_type_and_device_change_nothing(backend, op, default_float64):
    arguments = backend.arguments(plainest(op))
    expected = op.function(**arguments)
    default_float64()
    with torch.device("meta"):
        actual = op.function(**arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_op(lambda op: op.fused, quick=is_sample, ci=leads_template)
def test_a_grad_output_that_follows_the_batch_needs_no_new_graph(backend, op):
    def step(arguments):
        return op.fused(**arguments, grad_output=1 / len(arguments[first_name(arguments)]))

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((5, "default"), (6, "fail_on_recompile")):
        arguments = backend.arguments(plainest(op), shape=(rows, *[9] * (len(plainest(op).shape) - 1)))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(arguments), step(arguments))
