"""Validate the arguments of matching and of the losses. The kernels look at values themselves if checks are off."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.labels import parse_offsets
from tkernels.host.reduction import parse_reduction
from tkernels.host.values import checks_in_torch, reject
from tkernels.ops.box_iou.api import KINDS
from tkernels.ops.detection.options import (
    BOX_LOSSES,
    IGNORED,
    MAX_FRACTION,
    MIN_PIXELS,
    RULES,
    SAMPLED_ANCHORS,
    Batch,
    BoxOptions,
    BoxWeights,
    MatchOptions,
    RetinaNetOptions,
    SSDOptions,
)
from tkernels.ops.detection.reference import is_box
from tkernels.records import GroundTruth, require_boxes_and_labels

_BOXES_IN_PIXELS = f"no anchor reaches past {MAX_FRACTION:g}: the boxes are in pixels, and the anchors are not"
_ANCHORS_IN_PIXELS = f"no box reaches past {MAX_FRACTION:g}: the anchors are in pixels, and the boxes are not"


def match_options(rule: str, threshold: float, background_threshold: float | None) -> MatchOptions:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(map(repr, RULES))}; got {rule!r}")
    high = arguments.number("threshold", threshold)
    if not arguments.holds(high > 0, high <= 1):
        raise ValueError(f"threshold must be above 0 and at most 1; got {threshold}")
    if rule == "bipartite" and not arguments.holds(high == 0.5):
        raise ValueError(
            f"threshold has no effect with rule='bipartite'; got {threshold}. For one, use rule='per_prediction'"
        )
    if background_threshold is None:
        return MatchOptions(rule, high, high)
    if rule == "bipartite":
        raise ValueError(f"background_threshold must be None for rule='bipartite'; got {background_threshold}")
    low = arguments.number("background_threshold", background_threshold, "a number or None")
    if not arguments.holds(low >= 0, low <= high):
        raise ValueError(f"background_threshold must be from 0 to threshold, {threshold}; got {background_threshold}")
    return MatchOptions(rule, high, low)


def ssd_options(
    negative_ratio: float,
    ceil_mode: bool,
    min_negatives: int,
    background: int,
    box_weights: Sequence[float],
    reduction: str,
) -> SSDOptions:
    ratio = arguments.finite_number("negative_ratio", negative_ratio)
    min_negatives = arguments.integer("min_negatives", min_negatives)
    background = arguments.integer("background", background)
    _require_not_negative(negative_ratio=ratio, min_negatives=min_negatives, background=background)
    ceil_mode = arguments.flag("ceil_mode", ceil_mode)
    box = BoxOptions("smooth_l1", _box_weights(box_weights))
    return SSDOptions(ratio, ceil_mode, min_negatives, background, box, parse_reduction(reduction))


def retinanet_options(
    alpha: float, gamma: float, box_loss: str, box_weights: Sequence[float], reduction: str
) -> RetinaNetOptions:
    alpha = arguments.number("alpha", alpha)
    gamma = arguments.finite_number("gamma", gamma)
    if not arguments.holds(alpha >= 0, alpha <= 1):
        raise ValueError(f"alpha must be from 0 to 1; got {alpha}")
    _require_not_negative(gamma=gamma)
    if box_loss not in BOX_LOSSES:
        raise ValueError(f"box_loss must be one of {', '.join(map(repr, BOX_LOSSES))}; got {box_loss!r}")
    weights = _box_weights(box_weights)
    if box_loss in KINDS and not arguments.holds(*[weight != 0 for weight in weights]):
        raise ValueError(
            f"box_weights must not be 0 for box_loss={box_loss!r}, which divides by them; got {tuple(weights)}"
        )
    return RetinaNetOptions(alpha, gamma, BoxOptions(box_loss, weights), parse_reduction(reduction))


def match_inputs(truth: GroundTruth, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, offsets and anchors. The anchors are [N, M, 4], expanded if the images share them."""
    arguments.require_tensor("anchors", anchors, arguments.FLOATS)
    boxes, labels, offsets = parse_truth(truth, None, anchors, "anchors")
    if boxes.shape[0] >= 2**31:
        raise ValueError(f"truth.boxes must have under 2^31 rows, as matches are int32; got {boxes.shape[0]}")
    images = offsets.shape[0] - 1
    anchors = _anchors(anchors, images)
    if checks_in_torch(anchors):
        anchors = _checked_boxes("anchors", anchors, None)
        boxes = _checked_scale(boxes, owned_rows(offsets, labels.shape[0]), anchors)
    return boxes, offsets, anchors.expand(images, -1, -1)


def loss_inputs(
    class_logits: Tensor, box_deltas: Tensor, matches: Tensor, truth: GroundTruth, anchors: Tensor
) -> Batch:
    images, count, classes = require_predictions(class_logits, box_deltas, anchors)
    boxes, labels, offsets = parse_truth(truth, images, class_logits, "class_logits")
    arguments.require_constant("truth.boxes", truth.boxes)
    arguments.require_constant("anchors", anchors)
    arguments.require_tensor("matches", matches, arguments.INTEGERS, class_logits, "class_logits")
    if not arguments.same_shape(matches.shape, (images, count)):
        raise ValueError(f"matches must have shape {[images, count]}, as class_logits has; got {list(matches.shape)}")
    anchors = _anchors(anchors, images)
    if checks_in_torch(matches):
        labels = checked_labels(labels, offsets, classes)
        owned = offsets.long().diff()[:, None]
        match = arguments.signed(matches).long()
        bad = (match < IGNORED) | (match >= owned)
        rule = "a match is from -2 to below its image's box count, {}"
        matches = reject(matches, bad, "IndexError", "matches", rule, owned)
        anchors = _checked_boxes("anchors", anchors, match >= 0 if anchors.ndim == 3 else (match >= 0).any(0))
    anchors = anchors.expand(images, -1, -1)
    return Batch(class_logits, box_deltas, arguments.signed(matches), GroundTruth(boxes, labels, offsets), anchors)


def require_predictions(class_logits: Tensor, box_deltas: Tensor, anchors: Tensor) -> tuple[int, int, int]:
    """The counts of images, anchors and classes."""
    arguments.require_tensor("class_logits", class_logits, arguments.FLOATS)
    arguments.require_tensor("box_deltas", box_deltas, arguments.FLOATS, class_logits, "class_logits")
    arguments.require_tensor("anchors", anchors, arguments.FLOATS, class_logits, "class_logits")
    if class_logits.ndim != 3 or class_logits.shape[2] == 0:
        raise ValueError(
            f"class_logits must have shape [images, anchors, classes], with a class; got {list(class_logits.shape)}"
        )
    images, count, classes = class_logits.shape
    if not arguments.same_shape(box_deltas.shape, (images, count, 4)):
        raise ValueError(
            f"box_deltas must have shape {[images, count, 4]}, to go with class_logits; got {list(box_deltas.shape)}"
        )
    if anchors.ndim in (2, 3) and anchors.shape[-2] != count:
        raise ValueError(
            f"anchors must be as many as the {count} that class_logits predicts for; "
            f"got {anchors.shape[-2]}, in shape {list(anchors.shape)}"
        )
    return images, count, classes


def parse_truth(truth: GroundTruth, images: int | None, same_device_as: Tensor, whose: str) -> GroundTruth:
    if not isinstance(truth, GroundTruth):
        raise TypeError(f"truth must be a tkernels.GroundTruth; got {type(truth).__name__}")
    boxes, labels, offsets = truth
    arguments.require_box_format("truth.boxes", boxes)
    require_boxes_and_labels("truth.boxes", boxes, "truth.labels", labels, same_device_as, whose)
    arguments.require_tensor("truth.offsets", offsets, arguments.INTEGERS)
    if images is None:
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise ValueError(f"truth.offsets must have shape [images + 1]; got {list(offsets.shape)}")
        images = offsets.shape[0] - 1
    offsets = parse_offsets("truth.offsets", offsets, images, boxes.shape[0], same_device_as, whose)
    boxes = boxes.detach()
    if checks_in_torch(boxes):
        boxes = _checked_boxes("truth.boxes", boxes, owned_rows(offsets, labels.shape[0]))
    return GroundTruth(boxes, labels, offsets)


def _anchors(anchors: Tensor, images: int) -> Tensor:
    arguments.require_box_format("anchors", anchors)
    if anchors.ndim not in (2, 3) or anchors.shape[-1] != 4 or (anchors.ndim == 3 and anchors.shape[0] != images):
        raise ValueError(
            f"anchors must have shape [anchors, 4], or [{images}, anchors, 4] for {images} images; "
            f"got {list(anchors.shape)}"
        )
    return anchors.detach()


def _checked_boxes(name: str, boxes: Tensor, wanted: Tensor | None) -> Tensor:
    """Blame a coordinate that is not finite, or else the far corner."""
    corners = boxes.to(arguments.acc_dtype(boxes.dtype))
    bad = ~is_box(corners) if wanted is None else ~is_box(corners) & wanted
    inverted = torch.nn.functional.pad(corners[..., 2:] < corners[..., :2], (2, 0))
    blamed = ~corners.isfinite() | inverted
    # Finite corners in order can still span an area that overflows.
    blamed = blamed | ~blamed.any(-1, keepdim=True)
    rule = "a box is (x1, y1, x2, y2) with x1 <= x2, y1 <= y2 and a finite area"
    return reject(boxes, bad[..., None] & blamed, "ValueError", name, rule)


def _checked_scale(boxes: Tensor, owned: Tensor, anchors: Tensor) -> Tensor:
    """Stop if one of the boxes and the anchors is in pixels, and the other in fractions of the image.

    Overlaps cannot tell, as a valid batch of tiny boxes has none either. Each rule needs the whole batch to look wrong.
    Use the result in place of `boxes`, of which the `owned` rows are no padding. The kernels have a twin of this.
    """
    corners = boxes.to(arguments.acc_dtype(boxes.dtype))
    sides = corners[:, 2:] - corners[:, :2]
    # Anchors that are all 0 are padding.
    anchors_are_fractions = (anchors.abs() <= MAX_FRACTION).all() & (anchors != 0).any()
    bad = owned & (sides >= MIN_PIXELS).any(1) & anchors_are_fractions
    boxes = reject(boxes, bad, "ValueError", "truth.boxes", _BOXES_IN_PIXELS)

    sample = (anchors[:1] if anchors.ndim == 3 else anchors)[..., :SAMPLED_ANCHORS, :]
    boxes_are_fractions = (~owned | (corners.abs() <= MAX_FRACTION).all(1)).all()
    # A crop can leave a sliver in the first pixel, and a placeholder may fill it. Both touch the image's edge.
    is_inside = ((corners[:, :2] > 0) & (sides > 0) & (corners[:, 2:] <= 1)).all(1)
    bad = owned & is_inside & boxes_are_fractions & (sample.abs() >= MIN_PIXELS).any()
    return reject(boxes, bad, "ValueError", "truth.boxes", _ANCHORS_IN_PIXELS)


def checked_labels(labels: Tensor, offsets: Tensor, classes: int) -> Tensor:
    bad = owned_rows(offsets, labels.shape[0]) & ((labels.long() < 0) | (labels.long() >= classes))
    rule = "a label is from 0 to below the class count, {}"
    return reject(labels, bad, "IndexError", "truth.labels", rule, torch.full((), classes, device="cpu"))


def owned_rows(offsets: Tensor, rows: int) -> Tensor:
    """Which rows are no padding."""
    row = torch.arange(rows, device=offsets.device)
    return (offsets[0].long() <= row) & (row < offsets[-1].long())


def _box_weights(weights: Sequence[float]) -> BoxWeights:
    if not isinstance(weights, (tuple, list)):
        raise TypeError(f"box_weights must be a tuple of four numbers; got {type(weights).__name__}")
    if len(weights) != 4:
        raise ValueError(f"box_weights must be four numbers, for x, y, width and height; got {len(weights)}")
    return BoxWeights(*[arguments.finite_number("box_weights", weight, "four numbers") for weight in weights])


def _require_not_negative(**values: float) -> None:
    for name, value in values.items():
        if not arguments.holds(value >= 0):
            raise ValueError(f"{name} must not be negative; got {value}")
