import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.launcher.layout import Number

KINDS = ("iou", "giou", "diou", "ciou")


class Options(NamedTuple):
    kind: str
    eps: Number


def is_bad_target(target: Tensor) -> Tensor:
    # CPUs lack comparisons of the wider unsigned types.
    low, high = (target if target.is_floating_point() else target.double()).chunk(2, -1)
    return (low > high).any(-1)


def losses(box: Tensor, target: Tensor, options: Options) -> Tensor:
    """torch's minimum and maximum split a tie's slope evenly. Areas are taken as what they add to the overlap."""
    kind, eps = options
    box = box * torch.where((box + target.to(box.dtype)).isfinite().all(-1, keepdim=True), 1.0, math.nan)
    (low, high), (target_low, target_high) = box.chunk(2, -1), target.to(box.dtype, copy=True).chunk(2, -1)
    size, target_size = high - low, target_high - target_low
    overlap = high.minimum(target_high) - low.maximum(target_low)
    overlap = torch.where((overlap > 0).all(-1, keepdim=True), overlap, 0.0)
    hull = high.maximum(target_high) - low.minimum(target_low)

    shared, own, target_area = _area(overlap), _area(size), _area(target_size)
    unshared = (own - shared) + (target_area - shared)
    union = shared + (unshared + eps)
    # Of the two forms, each has the more accurate slope where it is chosen.
    miss = torch.where(2 * shared > union, (unshared + eps) / union, 1 - shared / union)
    if kind == "iou":
        return miss
    if kind == "giou":
        # Built from what the target adds round the box, this has no slopes that cancel when it adds nothing.
        zero = box.new_zeros(())
        added = (target_high - high).maximum(zero) + (low - target_low).maximum(zero)
        empty = (added[..., 0] * hull[..., 1] + size[..., 0] * added[..., 1]) - (target_area - shared)
        return miss + empty / (_area(hull) + eps)
    shift = ((low - target_low) + (high - target_high)) / 2
    loss = miss + shift.square().sum(-1) / (hull.square().sum(-1) + eps)
    if kind == "diou":
        return loss
    v = 4 / math.pi**2 * (_angle(size) - _angle(target_size)).square()
    return loss + torch.where(v == 0, 0.0, v / (miss + v + eps)).detach() * v


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _angle(size: Tensor) -> Tensor:
    """A point has the angle 0, and no slope."""
    (width, height), is_point = size.unbind(-1), (size == 0).all(-1)
    return torch.atan2(torch.where(is_point, 0.0, width + 0.0), torch.where(is_point, 1.0, height))
