"""`reduction` and `normalizer`, which mean the same for every loss."""

import math

import torch
from torch import Tensor

from tkernels.blocks.checks import launch_check_normalizer
from tkernels.host import arguments
from tkernels.host.operator import Operator, Outputs
from tkernels.host.values import checks_in_torch, reject
from tkernels.launcher.layout import Number

REDUCTIONS = ("none", "sum", "mean")


def parse_reduction(reduction: object) -> str:
    name = reduction.lower() if isinstance(reduction, str) else None
    if name is None or name not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean'; got {reduction!r}")
    return name


def parse_normalizer(normalizer: Number | None, reduction: str, input: Tensor) -> Number | None:
    """The divisor. None means: divide by what the loss counts."""
    if normalizer is None:
        return None if reduction == "mean" else 1.0
    if reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', whose divisor it replaces; got {reduction!r}")
    if isinstance(normalizer, Tensor):
        arguments.require_tensor("normalizer", normalizer, arguments.REALS)
        arguments.require_constant("normalizer", normalizer)
        if normalizer.ndim != 0:
            raise ValueError(f"normalizer must be a number or a 0-d tensor; got shape {list(normalizer.shape)}")
        if not checks_in_torch(normalizer):
            return checked_normalizer(arguments.on_device_of(input, "normalizer", normalizer).detach())[0]
        value = normalizer.to(arguments.acc_dtype(normalizer.dtype))
        bad = (value < 0) | ~value.isfinite()
        normalizer = reject(normalizer, bad, "ValueError", "normalizer", "it must be finite and not negative")
        return arguments.on_device_of(input, "normalizer", normalizer)
    divisor = arguments.finite_number("normalizer", normalizer, "a number or a 0-d tensor")
    if not arguments.holds(divisor >= 0):
        raise ValueError(f"normalizer must not be negative; got {normalizer}")
    return arguments.as_number(divisor, input)


@Operator
def checked_normalizer(normalizer: Tensor) -> Outputs:
    """The kernels that divide cannot assert this: their divisor may also be a sum of class weights, of any sign."""
    checked = torch.empty_like(normalizer)
    yield [checked]
    launch_check_normalizer(normalizer, checked)


def empty_loss(input: Tensor, like: Tensor, reduction: str) -> Tensor:
    """Room for a loss: one per element of `like`, in its memory order, or a scalar."""
    dtype = arguments.acc_dtype(input.dtype)
    return torch.empty_like(like, dtype=dtype) if reduction == "none" else input.new_empty((), dtype=dtype)


def reduce(losses: Tensor, reduction: str, divisor: Number | None, counted: Number = math.nan) -> Tensor:
    """What `blocks.reduction` does, for the references. Without a `divisor`, a mean divides by what was `counted`."""
    if reduction == "none":
        return losses
    count = counted if divisor is None else divisor
    total = losses.sum()
    if not isinstance(count, Tensor) and (divisor is None or count != 0):
        # A count of elements may depend on the data, and a trace cannot branch on that.
        return total / (max(count, 1) if divisor is None else count)
    count = count.to(total.dtype) if isinstance(count, Tensor) else total.new_zeros(())
    # A mean over nothing lets a NaN in the losses through, and no `grad_output` back.
    return torch.where(count == 0, total.detach() / math.inf, total / torch.where(count == 0, 1, count))


def chained(grad: Tensor, grad_output: Tensor) -> Tensor:
    """grad * grad_output, where 0 stays 0: a caller that divides by no tokens sends infinity or NaN."""
    return torch.where(grad == 0, 0.0, grad * grad_output)


def grad_scale(scale: Tensor, divisor: Number | None, grad_output: Tensor | None) -> Tensor:
    """scale * grad_output / divisor, which is 0 where nothing is counted, whatever the other two are."""
    count = divisor.to(scale.dtype) if isinstance(divisor, Tensor) else torch.full_like(scale, divisor or 0)
    factor = scale / count if grad_output is None else scale / count * grad_output.to(scale.dtype)
    return torch.where(count == 0, 0.0, factor)
