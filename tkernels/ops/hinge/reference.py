import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.launcher.layout import Number


class Options(NamedTuple):
    margin: Number
    squared: bool


def signs(target: Tensor) -> Tensor:
    """+1, -1, or NaN for a bad label."""
    # In an unsigned type, -1 would compare equal to the largest value.
    label = target.to(wide(target.dtype))
    return torch.where(label == 1, 1.0, torch.where((label == 0) | (label == -1), -1.0, math.nan))


def losses(score: Tensor, target: Tensor, options: Options) -> Tensor:
    gap = options.margin - signs(target).to(score.dtype) * score
    # As a factor, the mask has no slope at the kink, and lets a NaN through both ways. Adding 0 turns -0 into 0.
    hinges = torch.where(gap == -math.inf, 0, gap) * (gap > 0) + 0.0
    return hinges.square() if options.squared else hinges
