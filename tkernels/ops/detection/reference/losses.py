import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tkernels.ops.arguments import wide
from tkernels.ops.detection.options import (
    BACKGROUND,
    IGNORED,
    Batch,
    LossOptions,
    RetinaNetOptions,
    SSDOptions,
    box_weights,
)
from tkernels.ops.detection.reference.geometry import encode, is_box
from tkernels.ops.ragged import spans


class Assigned(NamedTuple):
    """All but the last are per anchor. `health` is 1 for each image, or NaN for one with bad input."""

    logits: Tensor
    errors: Tensor
    labels: Tensor
    positive: Tensor
    negative: Tensor
    health: Tensor


def ssd_loss(batch: Batch, options: SSDOptions) -> tuple[Tensor, ...]:
    logits, errors, label, positive, negative, health = _assign(batch, options)
    target = torch.where(positive, label, options.background)
    losses = -logits.log_softmax(2).gather(2, target[..., None])[..., 0]

    share = positive.sum(1, keepdim=True).float() * options.negative_ratio
    quota = (share.ceil() if options.ceil_mode else share.floor()).clamp(min=options.min_negatives)
    order = torch.where(negative, losses.detach(), -1.0).argsort(dim=1, descending=True, stable=True)
    chosen = positive | (negative & (order.argsort(1) < quota))
    # A NaN counts even where it is not mined, or it would hide a diverged model.
    classification = torch.where(chosen | losses.isnan(), losses, 0.0).sum(1) * health
    regression = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum((1, 2)) * health
    divisor = torch.where(health.isnan(), 0, positive.sum(1)).sum().clamp(min=1)
    return tuple(_reduce(sums, divisor, options.reduction) for sums in (classification, regression))


def retinanet_loss(batch: Batch, options: RetinaNetOptions) -> tuple[Tensor, ...]:
    logits, errors, label, positive, negative, health = _assign(batch, options)
    is_target = torch.where(positive, label, -1)[..., None] == torch.arange(logits.shape[2], device=logits.device)
    right = torch.where(is_target, logits, -logits)
    # Through the logarithm, the slope of a power under 1 stays finite where 1 - p underflows.
    log_miss = functional.logsigmoid(-right).clamp(min=-1e30)
    focus = (-right).sigmoid().square() if options.gamma == 2 else (options.gamma * log_miss).exp()
    losses = -focus * functional.logsigmoid(right)
    losses = torch.where(is_target, options.alpha * losses, (1 - options.alpha) * losses)
    classification = torch.where(positive | negative, losses.sum(2), 0.0).sum(1) * health
    # The slope of abs would be 0 at a NaN, and hide it from a loss scaler.
    regression = (errors * torch.where(errors.isnan(), errors, errors.sign()).detach()).sum((1, 2)) * health
    divisors = positive.sum(1).clamp(min=1) * logits.shape[0]
    return tuple(_reduce(sums, divisors, options.reduction) for sums in (classification, regression))


def _assign(batch: Batch, options: LossOptions) -> Assigned:
    class_logits, box_deltas, matches, boxes, labels, offsets, anchors = batch
    dtype = wide(torch.promote_types(class_logits.dtype, box_deltas.dtype))
    rows, match, labels, boxes = boxes.shape[0], matches.long(), labels.long(), boxes.to(dtype)
    first, owned, sound = spans(offsets, rows)
    first = torch.where(sound, first, 0)

    bad_rows = ~is_box(boxes) | (labels < 0) | (labels >= class_logits.shape[2])
    bad_before = functional.pad(bad_rows.cumsum(0), (1, 0))
    bad_matches = (match < IGNORED) | (match >= owned[:, None]) | ((match >= 0) & ~is_box(anchors.to(dtype)))
    healthy = sound & (bad_before[first + owned] == bad_before[first]) & ~bad_matches.any(1)
    health = torch.where(healthy, 1.0, math.nan).to(dtype)

    # Anchors without a box read one more row, which is padding.
    positive, negative = (match >= 0) & healthy[:, None], match == BACKGROUND
    row = torch.where(positive, first[:, None] + match, rows)
    targets = encode(functional.pad(boxes, (0, 0, 0, 1))[row], anchors.to(dtype), box_weights(options).values())
    logits, deltas = (values.to(dtype) * health[:, None, None] for values in (class_logits, box_deltas))
    return Assigned(
        torch.where((positive | negative)[..., None], logits, 0.0),
        torch.where(positive[..., None], deltas - targets, 0.0),
        functional.pad(labels, (0, 1))[row],
        positive,
        negative,
        health,
    )


def _reduce(sums: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return sums
    return (sums / divisor if reduction == "mean" else sums).sum()
