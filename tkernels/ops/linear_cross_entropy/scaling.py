"""The factor on slopes that are stored before the upstream gradient is known.

It is 1 / divisor, which makes the usual upstream gradient of 1 exact. In float16 that would flush nearly every
probability to zero, and the loss scale that prevents it comes only later. So there the slopes are stored as large
as they safely can be, and the divisor waits for the backward.
"""

import math

import torch
from torch import Tensor

from tkernels.host.reduction import reduce
from tkernels.ops.cross_entropy.options import Options

LARGEST_SLOPE = 2.0**15
# No class count has a larger logarithm.
MOST_LOG_CLASSES = 44


def float16_gain(like: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    """A power of two that lifts the bound on a slope to just under LARGEST_SLOPE."""
    logit_scale, softcap, z_loss, *_ = options.current
    stretch = logit_scale.abs() if isinstance(logit_scale, Tensor) else abs(logit_scale)
    reach = softcap if options.softcap is not None else stretch * torch.finfo(torch.float16).max
    heaviest = like.new_ones((), dtype=torch.float32)
    if weight is not None and len(weight):
        heaviest = weight.abs().amax().float()
    bound = stretch * (heaviest + 2 * z_loss * (reach + MOST_LOG_CLASSES))
    return (LARGEST_SLOPE / bound.clamp(min=2.0**-64)).log2().floor().exp2().float()


def remaining(upstream: Tensor, gain: Tensor | None, divisor_tensor: Tensor | None, options: Options) -> Tensor:
    """What the stored slopes still lack, as a column: a 0-d factor would be rounded to the type that it scales."""
    if gain is not None:
        upstream = upstream * reduce(1 / gain, "sum", math.nan, options.divisor, divisor_tensor)
    return upstream.reshape(-1, 1)
