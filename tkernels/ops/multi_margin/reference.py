import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.labels import weights_of
from tkernels.launcher.layout import Number


class Options(NamedTuple):
    margin: Number
    classes: Number
    squared: bool


def summed(scores: Tensor, target: Tensor, weight: Tensor, options: Options) -> tuple[Tensor, None]:
    own, rivals = _split(scores, target)
    return weights_of(target, weight) * _hinges(own, rivals, options).sum(-1) / options.classes, None


def greatest(scores: Tensor, target: Tensor, weight: Tensor, options: Options) -> tuple[Tensor, None]:
    own, rivals = _split(scores, target)
    # argmax takes the lowest class of a tie.
    best = rivals.gather(-1, rivals.argmax(-1, keepdim=True))
    return weights_of(target, weight) * _hinges(own, best, options)[..., 0], None


def _split(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The label's score, and all the scores with -inf in its place."""
    # One NaN spoils the slopes of its whole row.
    scores = scores * torch.where(scores.isnan().any(-1, keepdim=True), math.nan, 1.0)
    is_label = torch.arange(scores.shape[-1], device=scores.device) == target[..., None]
    return scores.gather(-1, target[..., None]), torch.where(is_label, -math.inf, scores)


def _hinges(own: Tensor, rivals: Tensor, options: Options) -> Tensor:
    gaps = options.margin - own + rivals
    # This has no slope at the kink, and lets a NaN through.
    hinges = torch.where((gaps <= 0) | (rivals == -math.inf), 0.0, gaps)
    return hinges.square() if options.squared else hinges
