"""Both losses, in blocks of anchors. Tensors have three axes: images, anchors, and classes, coordinates or 1."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tkernels.host import blockwise
from tkernels.host.arguments import acc_dtype, surely
from tkernels.host.blockwise import Result
from tkernels.ops.box_iou import api as overlap
from tkernels.ops.detection.options import (
    BACKGROUND,
    OVERLAP_EPSILON,
    Batch,
    LossOptions,
    RetinaNetOptions,
    SSDOptions,
    box_weights,
)
from tkernels.ops.detection.reference.geometry import decode, encode


class Targets(NamedTuple):
    """The boxes and labels, with one more row for anchors without a box to read. The rest is per image, [N]."""

    boxes: Tensor
    labels: Tensor
    first_row: Tensor
    positives: Tensor


def ssd_loss(batch: Batch, options: SSDOptions) -> tuple[Tensor, ...]:
    def entropies(logits: Tensor, label: Tensor, positive: Tensor) -> Tensor:
        return _cross_entropy(logits, torch.where(positive, label, options.background))

    targets = _targets(batch)
    losses = _class_terms(batch, targets, entropies, batch.matches.shape[1])
    share = targets.positives[:, None].float() * options.negative_ratio
    quota = (share.ceil() if options.ceil_mode else share.floor()).clamp(min=options.min_negatives)
    tensors, flags = [losses.detach(), batch.matches, quota], Result(losses.shape, torch.bool)
    (chosen,) = blockwise.evaluate(_mine, tensors, [flags], by_rows=True)
    classification = torch.where(chosen, losses, 0.0).sum(1)
    regression = _box_terms(batch, targets, options)
    divisor = targets.positives.sum().clamp(min=1)
    return tuple(_reduce(sums, divisor, options.reduction) for sums in (classification, regression))


def retinanet_loss(batch: Batch, options: RetinaNetOptions) -> tuple[Tensor, ...]:
    def focal_losses(logits: Tensor, label: Tensor, positive: Tensor) -> Tensor:
        is_target = torch.where(positive, label, -1) == torch.arange(logits.shape[2], device=logits.device)
        right = torch.where(is_target, logits, -logits)
        if surely(options.gamma == 2):
            focus = (-right).sigmoid().square()
        else:
            # Through the logarithm, the gradient of a power under 1 stays finite where 1 - p underflows.
            focus = (options.gamma * functional.logsigmoid(-right).clamp(min=-1e30)).exp()
        losses = -focus * functional.logsigmoid(right)
        return torch.where(is_target, options.alpha * losses, (1 - options.alpha) * losses).sum(2, keepdim=True)

    targets = _targets(batch)
    classification = _class_terms(batch, targets, focal_losses, 1)[:, 0]
    regression = _box_terms(batch, targets, options)
    divisors = targets.positives.clamp(min=1) * batch.logits.shape[0]
    return tuple(_reduce(sums, divisors, options.reduction) for sums in (classification, regression))


def _cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    """With the peak's 1 left out of the sum, a confident class keeps its loss and its gradient."""
    peak, at_peak = logits.max(2, keepdim=True)
    gaps = logits - peak
    # The product keeps the NaN of a peak that is not finite.
    rest = gaps.exp().scatter(2, at_peak, 0 * peak)
    return rest.sum(2, keepdim=True).log1p() - torch.where(label == at_peak, 0.0, gaps.gather(2, label))


def _mine(losses: Tensor, matches: Tensor, quota: Tensor) -> list[Tensor]:
    """Which anchors count, as [images, anchors]."""
    match = matches.long()
    order = torch.where(match == BACKGROUND, losses, -1.0).argsort(dim=1, descending=True, stable=True)
    # A NaN counts even where it is not mined, or it would hide a diverged model.
    return [(match >= 0) | ((match == BACKGROUND) & (order.argsort(1) < quota)) | losses.isnan()]


def _smooth_l1(errors: Tensor) -> Tensor:
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")


def _l1(errors: Tensor) -> Tensor:
    # The gradient of abs would be 0 at a NaN, and hide it from a loss scaler.
    return errors * torch.where(errors.isnan(), errors, errors.sign()).detach()


def _overlap_losses(deltas: Tensor, boxes: Tensor, anchors: Tensor, positive: Tensor, options: LossOptions) -> Tensor:
    """Measured from the anchor's corner, a small box far from the origin keeps its digits."""
    corner, far_corner = torch.where(positive, anchors, 0.0).chunk(2, -1)
    decoded = decode(torch.where(positive, deltas, 0.0), far_corner - corner, box_weights(options).values())
    wanted = boxes - torch.cat([corner, corner], -1)
    losses = overlap.losses(decoded, wanted, overlap.BoxIoUOptions(options.box_loss, OVERLAP_EPSILON))
    return torch.where(positive, losses[..., None], 0.0)


def _targets(batch: Batch) -> Targets:
    dtype = acc_dtype(torch.promote_types(batch.logits.dtype, batch.deltas.dtype))
    boxes, labels = functional.pad(batch.boxes.to(dtype), (0, 0, 0, 1)), functional.pad(batch.labels.long(), (0, 1))
    return Targets(boxes, labels, batch.offsets.long()[:-1], (batch.matches.long() >= 0).sum(1))


def _class_terms(
    batch: Batch, targets: Targets, loss: Callable[[Tensor, Tensor, Tensor], Tensor], width: int
) -> Tensor:
    """[N, width]: each anchor's `loss(logits, label, positive)`, or their sum if `width` is 1."""

    def terms(logits: Tensor, matches: Tensor, first_row: Tensor) -> Tensor:
        row, positive = _matched_rows(matches, first_row)
        counts = positive | (matches.long() == BACKGROUND)
        logits = torch.where(counts, logits.to(targets.boxes.dtype), 0.0)
        return torch.where(counts, loss(logits, targets.labels[row], positive), 0.0)

    result = Result((batch.logits.shape[0], width, 1), targets.boxes.dtype)
    return blockwise.differentiable(terms, [batch.logits, *_matching(batch, targets)], result, by_rows=True)[..., 0]


def _box_terms(batch: Batch, targets: Targets, options: LossOptions) -> Tensor:
    """[N]: the sum of the box loss over each image's positives."""

    def terms(deltas: Tensor, anchors: Tensor, matches: Tensor, first_row: Tensor) -> Tensor:
        row, positive = _matched_rows(matches, first_row)
        boxes = targets.boxes[row[..., 0]]
        deltas, anchors = deltas.to(boxes.dtype), anchors.to(boxes.dtype)
        if options.box_loss in overlap.KINDS:
            return _overlap_losses(deltas, boxes, anchors, positive, options)
        errors = torch.where(positive, deltas - encode(boxes, anchors, box_weights(options).values()), 0.0)
        return _l1(errors) if options.box_loss == "l1" else _smooth_l1(errors)

    tensors = [batch.deltas, batch.anchors, *_matching(batch, targets)]
    result = Result((batch.deltas.shape[0], 1, 1), targets.boxes.dtype)
    return blockwise.differentiable(terms, tensors, result, by_rows=True)[:, 0, 0]


def _matching(batch: Batch, targets: Targets) -> list[Tensor]:
    return [batch.matches[..., None], targets.first_row[:, None, None]]


def _matched_rows(matches: Tensor, first_row: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's row of the targets, and whether it is a positive."""
    positive = matches.long() >= 0
    return torch.where(positive, first_row + matches.long(), -1), positive


def _reduce(sums: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return sums
    return (sums / divisor if reduction == "mean" else sums).sum()
