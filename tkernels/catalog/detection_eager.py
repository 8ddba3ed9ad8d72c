"""Matching and the losses as a torch user would batch them, and as torchvision does. Images have equally many boxes.

They are the baselines of the benchmark and the oracle of the contract tests, so they share no code with the ops.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BOXES_PER_IMAGE = 7


def match_boxes(
    anchors: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    rule: str = "threshold",
    threshold: float = 0.5,
    background_threshold: float | None = None,
) -> tuple[Tensor]:
    iou = _iou(boxes.unflatten(0, (-1, BOXES_PER_IMAGE))[:, :, None], anchors.unsqueeze(-3))
    best, best_box = iou.max(1)
    box = torch.arange(BOXES_PER_IMAGE, device=iou.device)[:, None]
    matches = torch.full_like(best_box, -1)
    if rule != "bipartite":
        matches = matches.masked_fill(best >= (background_threshold or threshold), -2)
        matches = torch.where(best >= threshold, best_box, matches)
    if rule == "low_quality":
        matches = torch.where(((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1), best_box, matches)
    elif rule == "ssd":
        claims = torch.zeros_like(iou, dtype=torch.bool).scatter(2, iou.argmax(2, keepdim=True), True) & (iou > 0)
        matches = torch.where(claims.any(1), (claims * box).amax(1), matches)
    elif rule in ("bipartite", "per_prediction"):
        for _ in range(BOXES_PER_IMAGE):
            by_anchor = iou.mT.flatten(1)
            pair = torch.zeros_like(by_anchor, dtype=torch.bool).scatter(1, by_anchor.argmax(1, keepdim=True), True)
            pair = pair.unflatten(1, (-1, BOXES_PER_IMAGE)).mT & (iou > 0)
            matches = torch.where(pair.any(1), (pair * box).amax(1), matches)
            iou = iou.masked_fill(pair.any(1, keepdim=True) | pair.any(2, keepdim=True), 0)
    return (matches.int(),)


def ssd_loss(
    class_logits: Tensor,
    box_deltas: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    matches: Tensor | None = None,
    negative_ratio: float = 3.0,
    ceil_mode: bool = False,
    min_negatives: int = 0,
    background: int = 0,
    box_weights: Sequence[float] = (10.0, 10.0, 5.0, 5.0),
    reduction: str = "mean",
) -> Tensor:
    if matches is None:
        (matches,) = match_boxes(anchors, boxes, labels, offsets, "ssd")
    positive, row = matches >= 0, offsets[:-1, None] + matches.clamp(min=0)
    classes = torch.where(positive, labels[row], background).long()
    losses = functional.cross_entropy(class_logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)
    quota = (torch.ceil if ceil_mode else torch.floor)(negative_ratio * positive.sum(1, keepdim=True))
    rank = losses.masked_fill(matches != -1, -1).argsort(dim=1, descending=True, stable=True).argsort(1)
    chosen = positive | ((matches == -1) & (rank < quota.clamp(min=min_negatives)))
    targets = _encode(boxes[row], anchors, box_weights).to(box_deltas.dtype)
    distances = functional.smooth_l1_loss(box_deltas, targets, reduction="none")
    sums = (losses * chosen + distances.sum(2) * positive).sum(1)
    return sums if reduction == "none" else sums.sum() / (positive.sum().clamp(min=1) if reduction == "mean" else 1)


def retinanet_loss(
    class_logits: Tensor,
    box_deltas: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    matches: Tensor | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    box_loss: str = "l1",
    box_weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    reduction: str = "mean",
) -> Tensor:
    if matches is None:
        (matches,) = match_boxes(anchors, boxes, labels, offsets, "low_quality", 0.5, 0.4)
    positive, row = matches >= 0, offsets[:-1, None] + matches.clamp(min=0)
    one_hot = torch.zeros_like(class_logits).scatter(2, labels[row, None].long(), 1.0) * positive[..., None]
    signed = class_logits * (2 * one_hot - 1)
    balance = alpha * one_hot + (1 - alpha) * (1 - one_hot)
    losses = -balance * (-signed).sigmoid() ** gamma * functional.logsigmoid(signed)
    if box_loss in ("l1", "smooth_l1"):
        errors = (box_deltas - _encode(boxes[row], anchors, box_weights)).abs()
        distances = errors if box_loss == "l1" else torch.where(errors < 1, errors.square() / 2, errors - 0.5)
    else:
        distances = _overlap_loss(_decode(box_deltas, anchors, box_weights), boxes[row], box_loss)[..., None]
    sums = (losses.sum(2) * (matches != -2) + distances.sum(2) * positive).sum(1)
    if reduction == "mean":
        return (sums / positive.sum(1).clamp(min=1)).mean()
    return sums if reduction == "none" else sums.sum()


def _iou(first: Tensor, second: Tensor) -> Tensor:
    first, second = (boxes.to(torch.promote_types(boxes.dtype, torch.float32)) for boxes in (first, second))
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    overlap = sides.clamp(min=0).prod(-1)
    return overlap / (_sizes(first).prod(-1) + _sizes(second).prod(-1) - overlap)


def _encode(boxes: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    shifts = (boxes[..., :2] + boxes[..., 2:] - anchors[..., :2] - anchors[..., 2:]) / 2
    parts = torch.cat([shifts / _sizes(anchors), (_sizes(boxes) / _sizes(anchors)).log()], -1)
    return torch.stack([weight * part for weight, part in zip(weights, parts.unbind(-1), strict=True)], -1)


def _decode(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    parts = torch.stack([part / weight for weight, part in zip(weights, deltas.unbind(-1), strict=True)], -1)
    centres = (anchors[..., :2] + anchors[..., 2:]) / 2 + parts[..., :2] * _sizes(anchors)
    sizes = parts[..., 2:].clamp(max=math.log(62.5)).exp() * _sizes(anchors)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def _overlap_loss(boxes: Tensor, wanted: Tensor, kind: str) -> Tensor:
    lows, highs = (boxes[..., :2], wanted[..., :2]), (boxes[..., 2:], wanted[..., 2:])
    overlap = (torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0).prod(-1)
    union = _sizes(boxes).prod(-1) + _sizes(wanted).prod(-1) - overlap
    hull, miss = torch.maximum(*highs) - torch.minimum(*lows), 1 - overlap / (union + 1e-7)
    if kind in ("iou", "giou"):
        return miss if kind == "iou" else miss + (hull.prod(-1) - union) / (hull.prod(-1) + 1e-7)
    apart = ((lows[0] + highs[0] - lows[1] - highs[1]) / 2).square().sum(-1) / (hull.square().sum(-1) + 1e-7)
    if kind == "diou":
        return miss + apart
    v = (2 / math.pi * (torch.atan2(*_sizes(boxes).unbind(-1)) - torch.atan2(*_sizes(wanted).unbind(-1)))).square()
    return miss + apart + (v / (miss + v + 1e-7)).detach() * v


def _sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def torchvision_matcher() -> Callable[..., tuple[Tensor]]:
    from torchvision.models.detection._utils import Matcher
    from torchvision.ops import box_iou

    def match(
        anchors: Tensor, boxes: Tensor, rule: str, background_threshold: float, **unused: Tensor
    ) -> tuple[Tensor]:
        matcher = Matcher(0.5, background_threshold, allow_low_quality_matches=rule == "low_quality")
        return (torch.stack([matcher(box_iou(own, anchors)) for own in boxes.split(BOXES_PER_IMAGE)]).int(),)

    return match


def torchvision_ssd() -> Callable[..., Tensor]:
    from torchvision.models.detection._utils import BoxCoder, SSDMatcher
    from torchvision.models.detection.ssd import SSD
    from torchvision.ops import box_iou

    model = SimpleNamespace(box_coder=BoxCoder((10.0, 10.0, 5.0, 5.0)), neg_to_pos_ratio=3.0)
    matcher = SSDMatcher(0.5)

    def compute_loss(targets: list[dict[str, Tensor]], outputs: object, anchors: list[Tensor]) -> object:
        matches = [matcher(box_iou(target["boxes"], own)) for target, own in zip(targets, anchors, strict=True)]
        return SSD.compute_loss(model, targets, outputs, anchors, matches)

    return _on_stacked_boxes(compute_loss)


def torchvision_retinanet() -> Callable[..., Tensor]:
    from torchvision.models.detection._utils import Matcher
    from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead

    # Only the head's loss is used, so its layers are as small as they can be.
    model = SimpleNamespace(head=RetinaNetHead(1, 1, 1), proposal_matcher=Matcher(0.5, 0.4, True))
    return _on_stacked_boxes(functools.partial(RetinaNet.compute_loss, model))


def _on_stacked_boxes(compute_loss: Callable[..., Any]) -> Callable[..., Tensor]:
    def loss(
        class_logits: Tensor, box_deltas: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, anchors: Tensor
    ) -> Tensor:
        images = zip(boxes.split(BOXES_PER_IMAGE), labels.split(BOXES_PER_IMAGE), strict=True)
        targets = [{"boxes": own_boxes, "labels": own_labels} for own_boxes, own_labels in images]
        outputs = {"cls_logits": class_logits, "bbox_regression": box_deltas}
        losses: dict[str, Tensor] = compute_loss(targets, outputs, [anchors] * len(targets))
        return losses["classification"] + losses["bbox_regression"]

    return loss
