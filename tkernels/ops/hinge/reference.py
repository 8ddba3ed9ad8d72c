import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.launcher.layout import Number


class Options(NamedTuple):
    margin: Number
    squared: bool


def is_bad_target(target: Tensor) -> Tensor:
    # In an unsigned type, -1 would compare equal to the largest value.
    label = target.to(wide(target.dtype))
    return (label.abs() != 1) & (label != 0)


def losses(score: Tensor, target: Tensor, options: Options) -> Tensor:
    gap = options.margin - torch.where(target.to(score.dtype) == 1, score, -score)
    # As a factor, the mask has no slope at the kink, and lets a NaN through both ways. Adding 0 turns -0 into 0.
    hinges = torch.where(gap == -math.inf, 0, gap) * (gap > 0) + 0.0
    return hinges.square() if options.squared else hinges
