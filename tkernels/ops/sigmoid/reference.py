from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.launcher.layout import Number

# How far outside 0 to 1 a target may be. Resizing a mask overshoots by a few roundings, which may be bfloat16's.
SLACK = 2.0**-6


class Options(NamedTuple):
    """Without a `gamma` the loss is binary cross entropy. `square` says that it is 2, and `hard` that t is 0 or 1."""

    positive: Number = 1.0
    negative: Number = 1.0
    gamma: Number | None = None
    square: bool = False
    hard: bool = False


def is_bad_target(target: Tensor) -> Tensor:
    # CPUs lack comparisons of the wider unsigned types.
    value = target if target.is_floating_point() else target.float()
    return ~((value >= -SLACK) & (value <= 1 + SLACK))


def losses(logit: Tensor, target: Tensor, options: Options, pos_weight: Tensor | None = None) -> Tensor:
    yes = target.to(logit.dtype, copy=True)
    no = 1 - yes
    yes = yes if pos_weight is None else yes * pos_weight
    # The target's shares of the answer that the logit favours, and of the other. abs would have no slope at 0.
    says_yes = logit > 0
    right, wrong = torch.where(says_yes, yes, no), torch.where(says_yes, no, yes)
    size = torch.where(says_yes, logit, -logit)
    entropy = (yes + no) * (-size).exp().log1p() + wrong * torch.where(wrong == 0, 0.0, size)
    if options.gamma is None:
        return entropy
    # Both bounds are past where the odds are 0. They keep 0 times infinity out of the focus's slope.
    odds = (-size.clamp(max=1e4)).exp()
    miss = ((wrong + right * odds) / (1 + odds)).abs().clamp(min=torch.finfo(odds.dtype).tiny)
    return (options.positive * yes + options.negative * no) * miss**options.gamma * entropy
