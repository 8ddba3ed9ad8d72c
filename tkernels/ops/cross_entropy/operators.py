from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tkernels._settings import HAS_TRITON
from tkernels.host.arguments import wide
from tkernels.host.operator import Differentiable, Kept, Operator, Outputs, needs_dispatcher
from tkernels.ops.cross_entropy import reference, twin
from tkernels.ops.cross_entropy.options import Batch, Options, has_two_means

if HAS_TRITON:
    from tkernels.ops.cross_entropy import launches


def passes(options: Options) -> ModuleType:
    return launches if options.kernels else twin


def needs_expression(batch: Batch, upstream: Tensor | None = None) -> bool:
    """Whether the reference is being traced or transformed, which cannot see through its passes."""
    if batch.options.kernels or batch.options.group is not None:
        return False
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or needs_dispatcher((*batch[:4], upstream))
        # A vectorised Jacobian batches the upstream gradient.
        or (upstream is not None and torch._C._functorch.is_legacy_batchedtensor(upstream))
    )


@Operator
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    keep: bool,
    inplace: bool,
    options: Options,
) -> Outputs:
    """The loss, then each row's peak, rest and mass if `keep`, then the divisor if it had to be counted."""
    batch = Batch(input, target, weight, divisor_tensor, options)
    loss = _empty_loss(batch)
    kept = loss.new_empty((*batch.rows, 3)) if keep else None
    counted = batch.empty_counted()
    yield [tensor for tensor in (loss, kept, counted) if tensor is not None]
    passes(options).forward(batch, loss, kept, counted)


@Operator
def cross_entropy_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    kept: Tensor,
    upstream: Tensor,
    options: Options,
) -> Outputs:
    grad = _empty_gradient(input)
    yield [grad]
    passes(options).backward(
        Batch(input, target, weight, divisor_tensor, options), kept.contiguous(), upstream, 1.0, grad
    )


@Operator
def cross_entropy_fused(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    upstream: Tensor | None,
    scale: float,
    options: Options,
) -> Outputs:
    batch = Batch(input, target, weight, divisor_tensor, options)
    loss, grad = _empty_loss(batch), _empty_gradient(input)
    yield [loss, grad]
    passes(batch.options).fused(batch, loss, upstream, scale, grad)


@Operator
def count_labels(target: Tensor, weight: Tensor | None, classes: int, dtype: torch.dtype, options: Options) -> Outputs:
    counted = target.new_empty((2,) if has_two_means(weight, options) else (), dtype=dtype)
    yield [counted]
    passes(options).count(target, weight, classes, options.ignore_index, counted)


def fused(batch: Batch, upstream: Tensor | None, scale: float, inplace: bool) -> tuple[Tensor, Tensor]:
    arguments = (*batch[:4], upstream, scale, batch.options)
    if not inplace or needs_dispatcher(arguments):
        loss, grad = cross_entropy_fused(*arguments)
        return loss, grad
    cross_entropy_fused.prepare(*arguments)
    loss = _empty_loss(batch)
    passes(batch.options).fused(batch, loss, upstream, scale, batch.logits)
    return loss, _overwritten(batch.logits)


def span(tensor: Tensor) -> int | None:
    """Elements from a tensor's first to its last, or None if two of them may share memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return None
            reach += stride * (size - 1)
    return reach


def _empty_loss(batch: Batch) -> Tensor:
    shape = batch.rows if batch.options.reduction == "none" else ()
    return batch.logits.new_empty(shape, dtype=wide(batch.logits.dtype))


def _empty_gradient(input: Tensor) -> Tensor:
    """A slice such as logits[:, :-1] keeps its gaps, so that its rows and their gradients are aligned alike."""
    if not input.is_contiguous() and input.stride(-1) == 1:
        reach = span(input)
        if reach is not None and reach < 2 * input.numel():
            return input.new_empty_strided(input.shape, input.stride())
    return torch.empty_like(input)


def _overwritten(input: Tensor) -> Tensor:
    if not input.is_inference():
        torch.autograd.graph.increment_version(input)
    return input.detach()


def _keep(
    outputs: list[Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    keep: bool,
    inplace: bool,
    options: Options,
) -> Kept:
    counted = outputs[-1] if len(outputs) > 1 + keep else divisor_tensor
    return (input, target, weight, counted, outputs[1] if keep else None), (inplace, target.requires_grad, options)


def _gradients(upstream: Tensor, saved: Sequence[Any], state: tuple[bool, bool, Options]) -> list[Tensor | None]:
    inplace, to_target, options = state
    batch, kept = Batch(*saved[:4], options), saved[4]  # type: ignore[call-arg]
    if needs_expression(batch, upstream):
        return _by_autograd(upstream, batch, to_target)
    target_grad = reference.target_gradient(batch, upstream) if to_target else None
    arguments = (*saved, upstream, options)
    if kept is None:
        return [None, target_grad]
    if not inplace or needs_dispatcher(arguments):
        return [*cross_entropy_backward(*arguments), target_grad]
    cross_entropy_backward.prepare(*arguments)
    passes(options).backward(batch, kept, upstream, 1.0, batch.logits.detach())
    return [_overwritten(batch.logits), target_grad]


def _differentiable_gradients(
    upstream: Tensor, saved: Sequence[Any], state: tuple[bool, bool, Options]
) -> list[Tensor | None] | None:
    _, to_target, options = state
    if options.kernels or options.group is not None:
        return None
    return _by_autograd(upstream, Batch(*saved[:4], options), to_target)  # type: ignore[call-arg]


def _by_autograd(upstream: Tensor, batch: Batch, to_target: bool) -> list[Tensor | None]:
    create_graph, wanted = torch.is_grad_enabled(), (batch.logits.requires_grad, to_target)
    with torch.enable_grad():
        # Aliases keep the roles apart if the probabilities come from the logits.
        logits, target = (tensor.view_as(tensor) for tensor in batch[:2])
        # The expression counts its two divisors itself.
        divisor = None if batch.two_means else batch.divisor_tensor
        loss = reference.cross_entropy(Batch(logits, target, batch.weight, divisor, batch.options))
    leaves = [tensor for tensor, want in zip((logits, target), wanted, strict=True) if want]
    grads = iter(torch.autograd.grad(loss, leaves, upstream, create_graph=create_graph))
    return [next(grads) if want else None for want in wanted]


LOSS = Differentiable(cross_entropy, _keep, _gradients, _differentiable_gradients)
