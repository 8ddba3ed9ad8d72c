from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.operator import Differentiable, Kept, Operator, Outputs
from tkernels.host.reduction import empty_loss
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import flatten
from tkernels.launcher.plan import Problem
from tkernels.ops.hinge.kernels import FROM_SLOPES, HINGE
from tkernels.ops.hinge.options import Options


@Operator
def hinge_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    save_slopes: bool,
    options: Options,
) -> Outputs:
    loss = empty_loss(input, input, options.reduction)
    slopes = torch.empty_like(input, dtype=torch.uint8) if save_slopes else None
    yield [loss] if slopes is None else [loss, slopes]
    _one_pass(input, target, weight, divisor_tensor, options, loss=loss, slopes=slopes)


@Operator
def hinge_loss_fused(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    upstream: Tensor | None,
    scale: float,
    options: Options,
) -> Outputs:
    loss, grad = empty_loss(input, input, options.reduction), torch.empty_like(input)
    yield [loss, grad]
    _one_pass(input, target, weight, divisor_tensor, options, loss=loss, grad=grad, upstream=upstream, scale=scale)


@Operator
def hinge_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    upstream: Tensor,
    options: Options,
) -> Outputs:
    grad = torch.empty_like(input)
    yield [grad]
    _one_pass(input, target, weight, divisor_tensor, options, grad=grad, upstream=upstream)


@Operator
def hinge_loss_backward_from_slopes(
    slopes: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    upstream: Tensor,
    dtype: torch.dtype,
    options: Options,
) -> Outputs:
    grad = torch.empty_like(slopes, dtype=dtype)
    yield [grad]
    walk, (weights, factors) = flatten(grad, weight, upstream)
    launch_kernel(
        FROM_SLOPES,
        plan_on(FROM_SLOPES, Problem((walk.total,), dtype), grad.device),
        grad.device,
        slopes=slopes,
        weights=weights,
        upstream=factors,
        grads=grad,
        count=walk.total,
        sizes=walk.sizes,
        divisor=float(walk.total) if options.divisor is None else options.divisor,
        divisor_pointer=divisor_tensor,
    )


def _one_pass(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    options: Options,
    *,
    loss: Tensor | None = None,
    slopes: Tensor | None = None,
    grad: Tensor | None = None,
    upstream: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    losses, total = (loss, None) if options.reduction == "none" else (None, loss)
    # The outputs are dense and share one memory order, so walking any of them makes all of them flat.
    lead = next(tensor for tensor in (grad, slopes, losses, input) if tensor is not None)
    walk, (scores, labels, weights, factors) = flatten(lead, input, target, weight, upstream)
    device = input.device
    plan = plan_on(HINGE, Problem((walk.total,), input.dtype, "forward" if grad is None else "gradient"), device)
    partials = partials_for(total, plan)
    divisor = float(walk.total) if options.divisor is None else options.divisor
    launch_kernel(
        HINGE,
        plan,
        device,
        scores=scores,
        labels=labels,
        weights=weights,
        upstream=factors,
        losses=losses,
        partials=partials,
        slopes=slopes,
        grads=grad,
        count=walk.total,
        sizes=walk.sizes,
        margin=options.margin,
        margin_pointer=options.margin_tensor,
        scale=scale,
        divisor=divisor,
        divisor_pointer=divisor_tensor,
        SQUARED=options.squared,
    )
    finish(partials, total, divisor, divisor_tensor)


def _keep(
    outputs: list[Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    save_slopes: bool,
    options: Options,
) -> Kept:
    sources = [outputs[1]] if save_slopes else [input, target]
    return [*sources, weight, divisor_tensor], (save_slopes, input.dtype, options)


def _gradients(upstream: Tensor, kept: Sequence[Any], state: tuple[bool, torch.dtype, Options]) -> list[Tensor]:
    saved_slopes, dtype, options = state
    if saved_slopes:
        return hinge_loss_backward_from_slopes(*kept, upstream, dtype, options)
    return hinge_loss_backward(*kept, upstream, options)


LOSS = Differentiable(hinge_loss, _keep, _gradients)
