from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.host.reduction import empty_loss
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import Number, as_matrix, flatten, operand, scalar
from tkernels.launcher.plan import Problem, Variant
from tkernels.ops.nll.kernels import BACKWARD, FORWARD


class NLLOptions(NamedTuple):
    dim: int
    ignore_index: int | None
    log_input: bool
    reduction: str


def probability_floors(dtype: torch.dtype) -> tuple[float, float]:
    """PopART's least probability under the logarithm, and under the gradient's division."""
    return (6.104e-5, 6.104e-5) if dtype == torch.float16 else (1e-7, 1e-10)


class Batch(NamedTuple):
    """A checked call. Without a `divisor`, the mean counts one."""

    input: Tensor
    target: Tensor
    weight: Tensor | None
    divisor: Number | None
    options: NLLOptions


@Operator
def nll_loss(batch: Batch) -> Outputs:
    """The loss and, for a mean that has to count its rows, their summed weight."""
    input, target, weight, divisor, options = batch
    loss = empty_loss(input, target, options.reduction)
    counted = torch.empty_like(loss) if divisor is None else None
    yield [loss] if counted is None else [loss, counted]

    losses, total = (loss, None) if options.reduction == "none" else (None, loss)
    primary = target if losses is None else losses
    iteration_space, (labels, values) = flatten(primary, target, input, skip=(options.dim,))
    plan = plan_on(FORWARD, Problem((iteration_space.total,), input.dtype), input.device)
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
        count=iteration_space.total,
        sizes=iteration_space.sizes,
        classes=input.shape[options.dim],
        class_stride=input.stride(options.dim),
        ignore_index=options.ignore_index,
        divisor=number,
        divisor_pointer=pointer,
        FLOOR=None if options.log_input else probability_floors(input.dtype)[0],
    )
    finish(partials, total, divisor, partial_counts, counted)


@Operator
def nll_loss_backward(batch: Batch, grad_output: Tensor | None, scale: float) -> Outputs:
    input, target, weight, divisor, options = batch
    grad = torch.empty_like(input)
    yield [grad]

    number, pointer = scalar(divisor)
    probabilities = None if options.log_input else input
    matrix, (values, labels, factors) = as_matrix(grad, (options.dim,), probabilities, target, grad_output)
    launch_kernel(
        BACKWARD,
        plan_on(BACKWARD, Problem(matrix.shape, input.dtype, Variant(matrix.direction)), input.device),
        input.device,
        values=values,
        labels=labels,
        weights=operand(weight),
        grad_output=factors,
        grads=grad,
        class_stride=input.stride(options.dim),
        ignore_index=options.ignore_index,
        scale=scale,
        divisor=number,
        divisor_pointer=pointer,
        FLOOR=None if options.log_input else probability_floors(input.dtype)[1],
        **matrix.arguments,
    )


def fused(batch: Batch, grad_output: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """The two kernels in a row: a mean's gradient needs the whole count, and only the labels are read twice."""
    outputs = nll_loss(batch)
    return outputs[0], nll_loss_backward(_with_divisor(outputs, batch), grad_output, scale)[0]


def _with_divisor(outputs: list[Tensor], batch: Batch) -> Batch:
    return batch._replace(divisor=outputs[1]) if batch.divisor is None else batch


LOSS = Differentiable(nll_loss, _with_divisor, lambda grad_output, batch: nll_loss_backward(batch, grad_output, 1.0))
