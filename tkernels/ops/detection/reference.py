"""The same matching and losses in plain torch. Boxes are (x1, y1, x2, y2) on the last axis.

Matching takes one image at a time and, unlike the kernels, reads the offsets on the host. The losses work in blocks of
anchors. Their tensors have three axes: images, anchors, and classes, coordinates or 1.
"""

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
    IGNORED,
    MAX_GROWTH,
    OVERLAP_EPSILON,
    PADDLE_EPSILON,
    PADDLE_MIN_IOU,
    PADDLE_RULES,
    Batch,
    BoxOptions,
    BoxWeights,
    MatchOptions,
    RetinaNetOptions,
    SSDOptions,
    loss_dtype,
)

# IoUs held at once, unless a single box has more.
MAX_PAIRS = 2**20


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


def encode(boxes: Tensor, anchors: Tensor, weights: BoxWeights) -> Tensor:
    """The deltas that turn each anchor into its box."""
    size, anchor_size = boxes[..., 2:] - boxes[..., :2], anchors[..., 2:] - anchors[..., :2]
    shift = (boxes[..., :2] + 0.5 * size) - (anchors[..., :2] + 0.5 * anchor_size)
    growth = (size / anchor_size).log()
    x, y, width, height = weights
    moves = [weight * shift[..., axis] / anchor_size[..., axis] for axis, weight in enumerate((x, y))]
    return torch.stack([*moves, width * growth[..., 0], height * growth[..., 1]], -1)


def decode(deltas: Tensor, anchor_size: Tensor, weights: BoxWeights) -> Tensor:
    """The boxes that the deltas stand for, measured from each anchor's (x1, y1)."""
    moves = torch.stack([deltas[..., axis] / weight for axis, weight in enumerate(weights)], -1)
    centre = 0.5 + moves[..., :2]
    growth = moves[..., 2:]
    # The gradient of clamp would be 0 at a NaN.
    half = 0.5 * torch.where(growth > MAX_GROWTH, MAX_GROWTH, growth).exp()
    return torch.cat([(centre - half) * anchor_size, (centre + half) * anchor_size], -1)


def match_boxes(boxes: Tensor, offsets: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    matches: Tensor = _as_one_node(boxes, offsets, anchors, *options)
    return matches


@torch.library.custom_op(
    "tkernels::match_boxes_reference",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
    schema="(Tensor boxes, Tensor offsets, Tensor anchors, str rule, Scalar high, Scalar low) -> Tensor",
)
def _as_one_node(boxes: Tensor, offsets: Tensor, anchors: Tensor, rule: str, high: float, low: float) -> Tensor:
    """Its loops depend on values, which torch.compile cannot trace."""
    dtype = acc_dtype(torch.promote_types(boxes.dtype, anchors.dtype))
    options = MatchOptions(rule, high, low)
    matches = anchors.new_empty(anchors.shape[:2], dtype=torch.int32)
    starts = offsets.long().tolist()
    for image, own_anchors in enumerate(anchors if matches.numel() else ()):
        first, end = starts[image : image + 2]
        matches[image] = _match_image(boxes[first:end].to(dtype), own_anchors.to(dtype), options)
    return matches


_as_one_node.register_fake(
    lambda boxes, offsets, anchors, *options: anchors.new_empty(anchors.shape[:2], dtype=torch.int32)
)


def _match_image(boxes: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    paddle = options.rule in PADDLE_RULES
    best = torch.full_like(anchors[:, 0], -1)
    best_box, claim = (torch.full_like(best, BACKGROUND, dtype=torch.long) for _ in range(2))
    favourites = []
    step = max(MAX_PAIRS // len(anchors), 1)
    for first in range(0, len(boxes), step):
        iou = pairwise_iou(boxes[first : first + step], anchors, PADDLE_EPSILON if paddle else 0.0)
        top, top_box = iou.max(0)
        best_box = torch.where(top > best, first + top_box, best_box)
        best = best.maximum(top)
        peak, favourite = iou.max(1)
        box = torch.where(peak > 0, torch.arange(first, first + len(iou), device=iou.device), BACKGROUND)
        if options.rule == "low_quality":
            claim = claim.maximum(torch.where(iou == peak[:, None], box[:, None], BACKGROUND).amax(0))
        elif options.rule == "ssd":
            claim = claim.scatter_reduce(0, favourite, box, "amax")
        elif paddle:
            favourites += torch.where(peak >= PADDLE_MIN_IOU, favourite, BACKGROUND).tolist()

    matches = torch.full_like(claim, BACKGROUND)
    if options.rule != "bipartite":
        threshold = max(options.threshold, PADDLE_MIN_IOU) if paddle else options.threshold
        matches = torch.where(best >= options.background_threshold, IGNORED, matches)
        matches = torch.where(best >= threshold, best_box, matches)
    if paddle:
        claim = _pair_greedily(boxes, anchors, favourites, best_box)
    return torch.where(claim >= 0, best_box if options.rule == "low_quality" else claim, matches)


def _pair_greedily(boxes: Tensor, anchors: Tensor, favourites: list[int], best_box: Tensor) -> Tensor:
    """Each anchor's box, if pairs are made by highest IoU, then lowest anchor, then lowest box.

    A box and an anchor that are each other's best pair off, whatever the others do. Going from a box to its best
    anchor and on to that anchor's best box leads to such a pair. Each box joins that chain once and leaves it once,
    so there are at most four searches for each, however many boxes want the same anchors.
    """
    claim = torch.full_like(best_box, BACKGROUND)
    waiting = torch.ones_like(boxes[:, 0], dtype=torch.bool)

    def best_free_anchor(box: int) -> int:
        if favourites[box] >= 0 and claim[favourites[box]] >= 0:
            iou = pairwise_iou(boxes[box : box + 1], anchors, PADDLE_EPSILON)[0]
            peak, anchor = torch.where(claim < 0, iou, 0.0).max(0)
            favourites[box] = int(anchor) if peak >= PADDLE_MIN_IOU else BACKGROUND
        return favourites[box]

    def best_waiting_box(anchor: int) -> int:
        if not waiting[int(best_box[anchor])]:
            iou = pairwise_iou(boxes, anchors[anchor : anchor + 1], PADDLE_EPSILON)[:, 0]
            return int(torch.where(waiting, iou, 0.0).argmax())
        return int(best_box[anchor])

    for start in range(len(boxes)):
        chain = [start] if waiting[start] else []
        while chain:
            anchor = best_free_anchor(chain[-1])
            if anchor < 0:
                chain.pop()
            elif (rival := best_waiting_box(anchor)) != chain[-1]:
                chain.append(rival)
            else:
                claim[anchor] = chain.pop()
                waiting[rival] = False
    return claim


class Targets(NamedTuple):
    """The boxes and labels, with one more row for anchors without a box to read. The rest is per image, [N]."""

    boxes: Tensor
    labels: Tensor
    first_row: Tensor
    positives: Tensor


def ssd_loss(batch: Batch, options: SSDOptions) -> tuple[Tensor, ...]:
    def entropies(logits: Tensor, label: Tensor, positive: Tensor) -> Tensor:
        return cross_entropies(logits, torch.where(positive, label, options.background))

    targets = _targets(batch)
    losses = _class_terms(batch, targets, entropies, batch.matches.shape[1])
    share = targets.positives[:, None].float() * options.negative_ratio
    quota = (share.ceil() if options.ceil_mode else share.floor()).clamp(min=options.min_negatives)
    flags = Result(losses.shape, torch.bool)
    (chosen,) = blockwise.evaluate(_mine, [losses.detach(), batch.matches, quota], [flags], by_rows=True)
    classification = torch.where(chosen, losses, 0.0).sum(1)
    regression = _box_terms(batch, targets, options.box)
    divisor = targets.positives.sum().clamp(min=1)
    return tuple(_reduce(sums, divisor, options.reduction) for sums in (classification, regression))


def retinanet_loss(batch: Batch, options: RetinaNetOptions) -> tuple[Tensor, ...]:
    def class_losses(logits: Tensor, label: Tensor, positive: Tensor) -> Tensor:
        return focal_losses(logits, torch.where(positive, label, -1), options.alpha, options.gamma)

    targets = _targets(batch)
    classification = _class_terms(batch, targets, class_losses, 1)[:, 0]
    regression = _box_terms(batch, targets, options.box)
    divisors = targets.positives.clamp(min=1) * batch.logits.shape[0]
    return tuple(_reduce(sums, divisors, options.reduction) for sums in (classification, regression))


def focal_losses(logits: Tensor, label: Tensor, alpha: float, gamma: float) -> Tensor:
    """[..., 1] from [..., classes]. The label of background is -1."""
    is_target = label == torch.arange(logits.shape[-1], device=logits.device)
    right = torch.where(is_target, logits, -logits)
    if surely(gamma == 2):
        focus = (-right).sigmoid().square()
    else:
        # Through the logarithm, the gradient of a power under 1 stays finite where 1 - p underflows.
        focus = (gamma * functional.logsigmoid(-right).clamp(min=-1e30)).exp()
    losses = -focus * functional.logsigmoid(right)
    return torch.where(is_target, alpha * losses, (1 - alpha) * losses).sum(-1, keepdim=True)


def cross_entropies(logits: Tensor, label: Tensor) -> Tensor:
    """[..., 1] from [..., classes]. With the peak's 1 left out of the sum, a confident class keeps its gradient."""
    peak, at_peak = logits.max(-1, keepdim=True)
    gaps = logits - peak
    # The product keeps the NaN of a peak that is not finite.
    rest = gaps.exp().scatter(-1, at_peak, 0 * peak)
    return rest.sum(-1, keepdim=True).log1p() - torch.where(label == at_peak, 0.0, gaps.gather(-1, label))


def _mine(losses: Tensor, matches: Tensor, quota: Tensor) -> list[Tensor]:
    """Which anchors count, as [images, anchors]."""
    match = matches.long()
    order = torch.where(match == BACKGROUND, losses, -1.0).argsort(dim=1, descending=True, stable=True)
    # A NaN counts even where it is not mined, or it would hide a diverged model.
    return [(match >= 0) | ((match == BACKGROUND) & (order.argsort(1) < quota)) | losses.isnan()]


def _smooth_l1(errors: Tensor) -> Tensor:
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none")


def l1_losses(errors: Tensor) -> Tensor:
    # The gradient of abs would be 0 at a NaN, and hide it from a loss scaler.
    return errors * torch.where(errors.isnan(), errors, errors.sign()).detach()


def _overlap_losses(deltas: Tensor, boxes: Tensor, anchors: Tensor, positive: Tensor, options: BoxOptions) -> Tensor:
    """Measured from the anchor's corner, a small box far from the origin keeps its digits."""
    corner, far_corner = torch.where(positive, anchors, 0.0).chunk(2, -1)
    decoded = decode(torch.where(positive, deltas, 0.0), far_corner - corner, options.weights)
    wanted = boxes - torch.cat([corner, corner], -1)
    losses = overlap.losses(decoded, wanted, overlap.BoxIoUOptions(options.loss, OVERLAP_EPSILON))
    return torch.where(positive, losses[..., None], 0.0)


def _targets(batch: Batch) -> Targets:
    boxes = functional.pad(batch.truth.boxes.to(loss_dtype(batch.logits, batch.deltas)), (0, 0, 0, 1))
    labels = functional.pad(batch.truth.labels.long(), (0, 1))
    return Targets(boxes, labels, batch.truth.offsets.long()[:-1], (batch.matches.long() >= 0).sum(1))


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


def _box_terms(batch: Batch, targets: Targets, options: BoxOptions) -> Tensor:
    """[N]: the sum of the box loss over each image's positives."""

    def terms(deltas: Tensor, anchors: Tensor, matches: Tensor, first_row: Tensor) -> Tensor:
        row, positive = _matched_rows(matches, first_row)
        boxes = targets.boxes[row[..., 0]]
        deltas, anchors = deltas.to(boxes.dtype), anchors.to(boxes.dtype)
        if options.loss in overlap.KINDS:
            return _overlap_losses(deltas, boxes, anchors, positive, options)
        errors = torch.where(positive, deltas - encode(boxes, anchors, options.weights), 0.0)
        return l1_losses(errors) if options.loss == "l1" else _smooth_l1(errors)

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
