"""`reduction` and `normalizer`, which mean the same for every loss."""

import math

import torch
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.host import arguments
from tkernels.host.values import reject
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
        if checks_values(normalizer):
            value = normalizer.to(arguments.wide(normalizer.dtype))
            bad = (value < 0) | ~value.isfinite()
            normalizer = reject(normalizer, bad, "ValueError", "normalizer", "it must be finite and not negative")
        return arguments.on_device_of(input, "normalizer", normalizer)
    divisor = arguments.finite_number("normalizer", normalizer, "a number or a 0-d tensor")
    if divisor < 0:
        raise ValueError(f"normalizer must not be negative; got {normalizer}")
    return arguments.as_number(divisor, input)


def empty_loss(input: Tensor, like: Tensor, reduction: str) -> Tensor:
    """Room for a loss: one per element of `like`, in its memory order, or a scalar."""
    dtype = arguments.wide(input.dtype)
    return torch.empty_like(like, dtype=dtype) if reduction == "none" else input.new_empty((), dtype=dtype)


def reduce(losses: Tensor, reduction: str, divisor: Number | None, counted: Number = math.nan) -> Tensor:
    """What `blocks.reduction` does, for the references. Without a `divisor`, a mean divides by what was `counted`."""
    if reduction == "none":
        return losses
    count = counted if divisor is None else divisor
    if isinstance(count, Tensor):
        count = count.to(losses.dtype)
        return losses.sum() / torch.where(count == 0, math.inf, count)
    # A count of elements may depend on the data, and a trace cannot branch on that.
    return losses.sum() / (max(count, 1) if divisor is None else math.inf if count == 0 else count)
