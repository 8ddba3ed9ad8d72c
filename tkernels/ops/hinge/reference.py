import math

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.reduction import reduce
from tkernels.ops.hinge.options import Options


def signs(target: Tensor) -> Tensor:
    """+1, -1, or NaN for a bad label."""
    # In an unsigned type, -1 would compare equal to the largest value.
    label = target.to(wide(target.dtype))
    return torch.where(label == 1, 1.0, torch.where((label == 0) | (label == -1), -1.0, math.nan))


def hinge_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, divisor_tensor: Tensor | None, options: Options
) -> Tensor:
    dtype = wide(input.dtype)
    margin = options.margin if options.margin_tensor is None else options.margin_tensor.to(dtype)
    gap = margin - signs(target).to(dtype) * input.to(dtype)
    # As a factor, the mask has no slope at the kink, and lets a NaN through both ways. Adding 0 turns -0 into 0.
    losses = torch.where(gap == -math.inf, 0, gap) * (gap > 0) + 0.0
    if options.squared:
        losses = losses.square()
    if weight is not None:
        # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
        losses = losses * weight.to(dtype, copy=True)
    return reduce(losses, options.reduction, input.numel(), options.divisor, divisor_tensor)
