"""Boxes as (x1, y1, x2, y2) on the last axis."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tkernels.ops.detection.options import MAX_GROWTH


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def is_box(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] >= boxes[..., 0]) & (boxes[..., 3] >= boxes[..., 1]) & area(boxes).isfinite()


def pairwise_iou(boxes: Tensor, anchors: Tensor, epsilon: float) -> Tensor:
    """[boxes, anchors], with each operation rounded in upstream's order."""
    boxes = boxes[:, None]
    width, height = (
        (boxes[..., axis + 2].minimum(anchors[:, axis + 2]) - boxes[..., axis].maximum(anchors[:, axis])).clamp(min=0)
        for axis in range(2)
    )
    overlap = width * height
    return torch.where(overlap > 0, overlap / (area(boxes) + area(anchors) - overlap + epsilon), 0.0)


def encode(boxes: Tensor, anchors: Tensor, weights: Iterable[float]) -> Tensor:
    """The deltas that turn each anchor into its box."""
    size, anchor_size = boxes[..., 2:] - boxes[..., :2], anchors[..., 2:] - anchors[..., :2]
    shift = (boxes[..., :2] + 0.5 * size) - (anchors[..., :2] + 0.5 * anchor_size)
    growth = (size / anchor_size).log()
    x, y, width, height = weights
    moves = [weight * shift[..., axis] / anchor_size[..., axis] for axis, weight in enumerate((x, y))]
    return torch.stack([*moves, width * growth[..., 0], height * growth[..., 1]], -1)


def decode(deltas: Tensor, anchor_size: Tensor, weights: Iterable[float]) -> Tensor:
    """The boxes that the deltas stand for, measured from each anchor's (x1, y1)."""
    moves = torch.stack([deltas[..., axis] / weight for axis, weight in enumerate(weights)], -1)
    centre, growth = 0.5 + moves[..., :2], moves[..., 2:]
    # The gradient of clamp would be 0 at a NaN.
    half = 0.5 * torch.where(growth > MAX_GROWTH, MAX_GROWTH, growth).exp()
    return torch.cat([(centre - half) * anchor_size, (centre + half) * anchor_size], -1)
