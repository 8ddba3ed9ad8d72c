"""A loss's reference, with the template's labels, weights and reduction around it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tkernels.host import blockwise
from tkernels.host.arguments import acc_dtype
from tkernels.host.reduction import reduce
from tkernels.templates.elementwise.batch import Batch, ElementSpec


def reference_loss(loss: ElementSpec, batch: Batch) -> Tensor:
    input, target, weight, other, divisor, reduction, ignore_index, options = batch
    shape = loss.elements(input)
    wanted = None
    classes = None
    counted: Any = math.prod(shape)
    if batch.has_labels:
        target = target.long()[..., None]
        classes = torch.arange(input.shape[-1], device=input.device)
        if ignore_index is not None:
            wanted = target != ignore_index
            counted = wanted.sum() * input.shape[-1]
    is_box = loss.width > 1
    if weight is not None and is_box:
        weight = weight[..., None]
    if weight is not None:
        wanted = weight != 0 if wanted is None else wanted & (weight != 0)

    each = (*shape, 1) if is_box else shape
    result = blockwise.Result(each if reduction == "none" else (), acc_dtype(input.dtype))
    terms = functools.partial(_terms, loss, options, result.dtype)
    total = blockwise.differentiable(terms, [input, target, weight, other, wanted, classes], result, by_rows=is_box)
    return reduce(total.squeeze(-1) if is_box and reduction == "none" else total, reduction, divisor, counted)


def _terms(
    loss: ElementSpec,
    options: Any,
    dtype: torch.dtype,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    other: Tensor | None,
    wanted: Tensor | None,
    classes: Tensor | None,
) -> Tensor:
    input = input.to(dtype)
    if classes is not None:
        target = (target == classes).to(dtype)
    if wanted is not None:
        # What is left out may hold anything, and `where` alone stops a NaN on its way back.
        input = torch.where(wanted, input, 0.0)
    # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
    others = [] if other is None else [other.to(dtype, copy=True)]
    losses = loss.reference(input, target, options, *others).to(dtype)
    losses = losses[..., None] if loss.width > 1 else losses
    losses = losses if weight is None else losses * weight.to(dtype, copy=True)
    return losses if wanted is None else torch.where(wanted, losses, 0.0)
