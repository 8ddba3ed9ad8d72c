"""Matching and the DETR losses as a torch user would stack them, for images with equally many boxes.

It is the baseline of the benchmark and the oracle of the contract tests, so it shares no code with the ops.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def linear_assignment(cost: Tensor, offsets: Tensor | None = None) -> tuple[Tensor]:
    return (_scipy_matches(cost if offsets is None else _by_image(cost, offsets, -2)),)


def match_queries(
    class_logits: Tensor,
    pred_boxes: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    **options: Any,
) -> tuple[Tensor]:
    return (_scipy_matches(costs(class_logits, pred_boxes, boxes, labels, offsets, **options)),)


@torch.no_grad()
def costs(
    class_logits: Tensor,
    pred_boxes: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    box_format: str = "cxcywh",
    class_cost: str = "focal",
    weights: Sequence[float] = (2.0, 5.0, 2.0),
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """[..., images, boxes, queries]. Rounded to 16 bits, they would give other matches."""
    dtype = torch.promote_types(class_logits.dtype, torch.float32)
    scores = class_logits.to(dtype).softmax(-1) if class_cost == "softmax" else class_logits.to(dtype).sigmoid()
    label = _by_image(labels.long(), offsets, 0)[..., None].expand(*scores.shape[:-2], -1, scores.shape[-2])
    p = scores.mT.gather(-2, label)
    as_right, as_wrong = -((1 - p) ** gamma) * (p + 1e-8).log(), -(p**gamma) * (1 - p + 1e-8).log()
    wrongness = -p if class_cost == "softmax" else alpha * as_right - (1 - alpha) * as_wrong
    distance, _, giou = _compare(
        pred_boxes.to(dtype).unsqueeze(-3), _by_image(boxes.to(dtype), offsets, 0).unsqueeze(-2), box_format
    )
    return weights[0] * wrongness + weights[1] * distance - weights[2] * giou


def detr_loss(
    class_logits: Tensor,
    pred_boxes: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    matches: Tensor | None = None,
    box_format: str = "cxcywh",
    class_loss: str = "focal",
    alpha: float | None = None,
    gamma: float = 2.0,
    background_weight: float = 0.1,
    normalizer: float | None = None,
) -> Tensor:
    if matches is None:
        (matches,) = match_queries(class_logits, pred_boxes, boxes, labels, offsets)
    positive, row = matches >= 0, offsets[:-1, None] + matches.clamp(min=0)
    distance, iou, giou = _compare(pred_boxes, boxes[row], box_format)
    divisor = normalizer or max(len(boxes), 1)
    box_terms = ((distance + 1 - giou) * positive).sum((-2, -1)) / divisor

    classes = class_logits.shape[-1]
    if class_loss == "softmax":
        label = torch.where(positive, labels[row], classes - 1).long()
        losses = -class_logits.log_softmax(-1).gather(-1, label[..., None])[..., 0]
        weight = (positive + background_weight * (matches == -1).double()).to(box_terms.dtype)
        return box_terms + (losses * weight).sum((-2, -1)) / weight.sum((-2, -1)).clamp(min=1e-30)
    one_hot = (labels[row, None] == torch.arange(classes, device=labels.device)) & positive[..., None]
    if class_loss == "focal":
        alpha = 0.25 if alpha is None else alpha
        signed = torch.where(one_hot, class_logits, -class_logits)
        losses = -((-signed).sigmoid() ** gamma) * functional.logsigmoid(signed)
        losses = torch.where(one_hot, alpha * losses, (1 - alpha) * losses)
    else:
        target = iou.detach()[..., None] * one_hot
        focus = (0.75 if alpha is None else alpha) * class_logits.detach().sigmoid() ** gamma
        entropy = -target * functional.logsigmoid(class_logits) - (1 - target) * functional.logsigmoid(-class_logits)
        losses = torch.where(one_hot, target, focus) * entropy
    return box_terms + (losses.sum(-1) * (matches != -2)).sum((-2, -1)) / divisor


def _by_image(stacked: Tensor, offsets: Tensor, axis: int) -> Tensor:
    images = len(offsets) - 1
    return torch.unflatten(stacked, axis, (images, stacked.shape[axis] // max(images, 1)))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _scipy_matches(cost: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    if cost.is_meta:
        return cost.new_empty((*cost.shape[:-2], cost.shape[-1]), dtype=torch.int32)
    on_host = cost.cpu().double().numpy()
    matches = np.full((*cost.shape[:-2], cost.shape[-1]), -1, np.int32)
    for problem in np.ndindex(cost.shape[:-2]):
        box, query = linear_sum_assignment(on_host[problem])
        matches[problem][query] = box
    return torch.from_numpy(matches).to(cost.device)


def _compare(pred: Tensor, wanted: Tensor, box_format: str) -> tuple[Tensor, Tensor, Tensor]:
    """The L1 distance, the IoU and the GIoU."""
    first, second = pred[..., :2], pred[..., 2:]
    low, high = (first - second / 2, first + second / 2) if box_format == "cxcywh" else (first, second)
    centre, size = (first, second) if box_format == "cxcywh" else ((low + high) / 2, high - low)
    wanted_low, wanted_high = wanted[..., :2], wanted[..., 2:]
    wanted_size = wanted_high - wanted_low
    distance = ((centre - (wanted_low + wanted_high) / 2).abs() + (size - wanted_size).abs()).sum(-1)
    overlap = _area((torch.minimum(high, wanted_high) - torch.maximum(low, wanted_low)).clamp(min=0))
    union = _area(size) + _area(wanted_size) - overlap
    hull = _area(torch.maximum(high, wanted_high) - torch.minimum(low, wanted_low))
    return distance, overlap / union, overlap / union - (hull - union) / hull


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]
