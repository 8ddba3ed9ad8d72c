import math

import torch
from torch import Tensor

from tkernels.ops.arguments import wide
from tkernels.ops.hinge.options import Options
from tkernels.ops.reduction import reduce


def signs(target: Tensor) -> Tensor:
    """+1, -1, or NaN for a bad label."""
    # In an unsigned type, -1 would compare equal to the largest value.
    label = target.to(wide(target.dtype))
    return torch.where(label == 1, 1.0, torch.where((label == 0) | (label == -1), -1.0, math.nan))


def hinge_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, divisor_tensor: Tensor | None, options: Options
) -> Tensor:
    dtype = wide(input.dtype)
    gap = options.margin - signs(target).to(dtype) * input.to(dtype)
    # Both arms have the same value. The second has no slope, at the kink and for NaN alike.
    losses = torch.where(gap > 0, gap, gap.detach().clamp(min=0))
    if options.squared:
        losses = losses.square()
    if weight is not None:
        losses = losses * weight.to(dtype)
    return reduce(losses, options.reduction, input.numel(), options.divisor, divisor_tensor)
