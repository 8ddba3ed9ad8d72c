"""The factor on gradients that are stored before the upstream one is known.

It is 1 / divisor, which makes the usual upstream gradient of 1 exact. In float16 that would flush nearly every
probability to zero, and the loss scale that prevents it comes only later. So there the logits' gradient is stored as
large as it safely can be, and the divisor waits for the backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Common
from tkernels.launcher.layout import Number

SlopeBound = Callable[[Tensor, Number, Any], Tensor]

LARGEST_SLOPE = 2.0**15


def float16_gain(like: Tensor, weight: Tensor | None, common: Common, options: Any, slope_bound: SlopeBound) -> Tensor:
    """A power of two that lifts the bound on a slope to just under LARGEST_SLOPE."""
    stretch = common.logit_scale.abs() if isinstance(common.logit_scale, Tensor) else abs(common.logit_scale)
    largest_z = stretch * torch.finfo(torch.float16).max if common.softcap is None else common.softcap
    heaviest = like.new_ones((), dtype=torch.float32)
    if weight is not None and len(weight):
        heaviest = weight.abs().amax().float()
    bound = stretch * slope_bound(heaviest, largest_z, options)
    return (LARGEST_SLOPE / bound.clamp(min=2.0**-64)).log2().floor().exp2().float()
