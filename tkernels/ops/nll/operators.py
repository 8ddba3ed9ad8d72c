from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import empty_loss
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import Number, as_matrix, flatten, operand, scalar
from tkernels.launcher.plan import Problem, Variant
from tkernels.ops.nll.kernels import BACKWARD, FORWARD
from tkernels.ops.nll.options import Options, probability_floors


@Operator
def nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, divisor: Number | None, options: Options) -> Outputs:
    """The loss and, for a mean that has to count its rows, their summed weight."""
    loss = empty_loss(input, target, options.reduction)
    counted = torch.empty_like(loss) if divisor is None else None
    yield [loss] if counted is None else [loss, counted]

    losses, total = (loss, None) if options.reduction == "none" else (None, loss)
    lead = target if losses is None else losses
    walk, (labels, values) = flatten(lead, target, input, skip=(options.dim,))
    plan = plan_on(FORWARD, Problem((walk.total,), input.dtype), input.device)
    partials, partial_counts = partials_for(total, plan), partials_for(counted, plan)
    number, pointer = scalar(divisor)
    launch_kernel(
        FORWARD,
        plan,
        input.device,
        values=values,
        labels=labels,
        weights=operand(weight),
        losses=losses,
        partials=partials,
        partial_counts=partial_counts,
        count=walk.total,
        sizes=walk.sizes,
        classes=input.shape[options.dim],
        class_stride=input.stride(options.dim),
        ignore_index=options.ignore_index,
        divisor=number,
        divisor_pointer=pointer,
        FLOOR=None if options.log_input else probability_floors(input.dtype)[0],
    )
    finish(partials, total, divisor, partial_counts, counted)


@Operator
def nll_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor: Number | None,
    upstream: Tensor | None,
    scale: float,
    options: Options,
) -> Outputs:
    grad = torch.empty_like(input)
    yield [grad]

    number, pointer = scalar(divisor)
    probabilities = None if options.log_input else input
    matrix, (values, labels, factors) = as_matrix(grad, (options.dim,), probabilities, target, upstream)
    launch_kernel(
        BACKWARD,
        plan_on(BACKWARD, Problem(matrix.shape, input.dtype, Variant(matrix.direction)), input.device),
        input.device,
        values=values,
        labels=labels,
        weights=operand(weight),
        upstream=factors,
        grads=grad,
        class_stride=input.stride(options.dim),
        ignore_index=options.ignore_index,
        scale=scale,
        divisor=number,
        divisor_pointer=pointer,
        FLOOR=None if options.log_input else probability_floors(input.dtype)[1],
        **matrix.arguments,
    )


def fused(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor: Number | None,
    upstream: Tensor | None,
    scale: float,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """The two kernels in a row: a mean's gradient needs the whole count, and only the labels are read twice."""
    outputs = nll_loss(input, target, weight, divisor, options)
    tensors, _ = _save(outputs, input, target, weight, divisor, options)
    return outputs[0], nll_loss_backward(*tensors, upstream, scale, options)[0]


def _save(
    outputs: list[Tensor],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    divisor: Number | None,
    options: Options,
) -> Saved:
    return (input, target, weight, outputs[1] if len(outputs) > 1 else divisor), options


def _gradients(upstream: Tensor, saved: Sequence[Any], options: Options) -> list[Tensor]:
    return nll_loss_backward(*saved, upstream, 1.0, options)


LOSS = Differentiable(nll_loss, _save, _gradients)
