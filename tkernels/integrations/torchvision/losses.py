"""A detector's `compute_loss` in terms of tkernels' ops, with the settings read from the model at every step."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.models.detection.retinanet import RetinaNetClassificationHead, RetinaNetHead, RetinaNetRegressionHead
from torchvision.models.detection.ssd import SSD

import tkernels as tk
from tkernels import _torch

Target = dict[str, Tensor]

_DISTANCES = ("l1", "smooth_l1")
_OVERLAPS = ("giou", "diou", "ciou")
_MAX_GROWTH = math.log(1000 / 16)
_BAD_BOXES = "tkernels: the boxes of targets must be (x1, y1, x2, y2), finite, and have a positive width and height"
_BAD_LABELS = "tkernels: the labels of targets must be from 0 to below the class count"


def require_supported(model: Any) -> None:
    if isinstance(model, FCOS):
        require_stock("model.head", model.head, FCOSHead, "compute_loss")
    else:
        _matching(model)
        _loss_for(model)


def anchored_loss(
    model: Any,
    targets: Sequence[Target],
    head_outputs: dict[str, Tensor],
    anchors: list[Tensor],
    matched_idxs: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    """For SSD and RetinaNet, whose matching is an op too."""
    truth = _truth_of(targets)
    stacked = torch.stack(anchors)
    matching = _matching(model)
    # Whoever calls SSD's compute_loss may bring matches. Its forward brings none for hidden targets.
    matches = torch.stack(matched_idxs) if matched_idxs else tk.match_boxes(truth, stacked, **matching)
    loss = _loss_for(model)
    classification, regression = loss(
        head_outputs["cls_logits"], head_outputs["bbox_regression"], matches, truth, stacked
    )
    # After the losses, whose own checks, if they are on, can say more.
    _assert_boxes_have_area(truth)
    # In each model's own order, for code that unpacks the values.
    if isinstance(model, SSD):
        return {"bbox_regression": regression, "classification": classification}
    return {"classification": classification, "bbox_regression": regression}


def _loss_for(model: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    """The loss with the model's present settings."""
    if isinstance(model, SSD):
        require_stock("model", model, SSD, "forward")
        weights = _box_weights("model.box_coder", model.box_coder)
        return partial(tk.ssd_loss, negative_ratio=model.neg_to_pos_ratio, ceil_mode=True, box_weights=weights)

    require_stock("model.head", model.head, RetinaNetHead, "compute_loss")
    classes = model.head.classification_head
    boxes = model.head.regression_head
    require_stock("model.head.classification_head", classes, RetinaNetClassificationHead, "compute_loss")
    require_stock("model.head.regression_head", boxes, RetinaNetRegressionHead, "compute_loss")
    box_loss = boxes._loss_type
    if box_loss not in _DISTANCES + _OVERLAPS:
        offered = ", ".join(map(repr, _DISTANCES + _OVERLAPS))
        raise ValueError(f"the box loss of model.head.regression_head must be one of {offered}; got {box_loss!r}")
    weights = _box_weights("model.head.regression_head.box_coder", boxes.box_coder)
    if box_loss in _OVERLAPS and not math.isclose(boxes.box_coder.bbox_xform_clip, _MAX_GROWTH):
        raise ValueError(
            f"model.head.regression_head.box_coder.bbox_xform_clip must be log(1000 / 16) for the box loss "
            f"{box_loss!r}; got {boxes.box_coder.bbox_xform_clip}"
        )
    return partial(tk.retinanet_loss, box_loss=box_loss, box_weights=weights)


def _matching(model: Any) -> dict[str, Any]:
    matcher = model.proposal_matcher
    if type(matcher) is Matcher:
        rule = "low_quality" if matcher.allow_low_quality_matches else "threshold"
    elif type(matcher) is SSDMatcher and not matcher.allow_low_quality_matches:
        rule = "ssd"
    else:
        raise ValueError(f"model.proposal_matcher must be a stock Matcher or SSDMatcher; got {type(matcher).__name__}")
    if isinstance(model, SSD) and matcher.low_threshold != matcher.high_threshold:
        # The stock loss would mine the ignored anchors as negatives.
        raise ValueError(
            f"model.proposal_matcher.low_threshold must equal high_threshold, {matcher.high_threshold}, in an SSD; "
            f"got {matcher.low_threshold}"
        )
    return {"rule": rule, "threshold": matcher.high_threshold, "background_threshold": matcher.low_threshold}


def _box_weights(name: str, coder: Any) -> tuple[float, ...]:
    if type(coder) is not BoxCoder:
        raise ValueError(f"{name} must be a stock BoxCoder; got {type(coder).__name__}")
    return tuple(coder.weights)


def fcos_loss(
    model: Any,
    targets: Sequence[Target],
    head_outputs: dict[str, Tensor],
    anchors: list[Tensor],
    num_anchors_per_level: list[int],
) -> dict[str, Tensor]:
    """FCOS keeps its own matching, which does not wait for the device."""
    require_supported(model)
    truth = _truth_of(targets)
    logits = head_outputs["cls_logits"]
    distances = head_outputs["bbox_regression"]
    # Before the losses, which see only the labels that are matched, and take -1 for background.
    _assert_labels_are_classes(truth, logits.shape[-1])
    _assert_boxes_have_area(truth)
    matches = torch.stack(FCOS.compute_loss(_MatchingOnly(model), targets, {}, anchors, num_anchors_per_level))
    positive = matches >= 0
    count = positive.sum().clamp(min=1)

    # The background reads a last row that is added for it.
    row = torch.where(positive, truth.offsets[:-1, None] + matches, -1)
    labels = functional.pad(truth.labels.long(), (0, 1), value=-1)[row]
    boxes = functional.pad(truth.boxes.detach(), (0, 0, 0, 1))[row]

    coder = model.head.box_coder
    stacked = torch.stack(anchors)
    decoded = coder.decode(distances.to(torch.promote_types(distances.dtype, torch.float32)), stacked)
    # These anchors are not widened. The centres that the matching found inside the boxes are rounded to their type.
    centreness = torch.where(positive, _centreness(coder.encode(stacked, boxes)), 0.0)
    # A weight of 0 would let the background's NaN through.
    guesses = torch.where(positive, head_outputs["bbox_ctrness"].squeeze(2), 0.0)
    return {
        "classification": tk.sigmoid_focal_loss(logits, labels, ignore_index=None, normalizer=count),
        "bbox_regression": tk.box_iou_loss(decoded, boxes, kind="giou", weight=positive, normalizer=count),
        "bbox_ctrness": tk.binary_cross_entropy_with_logits(guesses, centreness, positive, normalizer=count),
    }


class _MatchingOnly:
    """Takes the model's place in FCOS's `compute_loss`, which then returns the matches that it hands to the head."""

    def __init__(self, model: Any) -> None:
        self.center_sampling_radius = model.center_sampling_radius

    @property
    def head(self) -> "_MatchingOnly":
        return self

    def compute_loss(self, targets: object, head_outputs: object, anchors: object, matches: object) -> object:
        return matches


def _centreness(distances: Tensor) -> Tensor:
    """1 at a box's centre and 0 at its edges, from a point's distances to the left, top, right and bottom."""
    before, after = distances.chunk(2, -1)
    return (before.minimum(after) / before.maximum(after)).prod(-1).sqrt()


def _truth_of(targets: Sequence[Target]) -> tk.GroundTruth:
    boxes = [target["boxes"] for target in targets]
    # Datasets often give an image without boxes a placeholder label, which torchvision never reads.
    labels = [target["labels"] if len(target["boxes"]) else target["labels"].flatten()[:0] for target in targets]
    return tk.GroundTruth.from_lists(boxes, labels)


def _assert_boxes_have_area(truth: tk.GroundTruth) -> None:
    """torchvision refuses a box without one, which the ops take."""
    sizes = truth.boxes[:, 2:] - truth.boxes[:, :2]
    _torch.assert_async(((sizes > 0) & (sizes < torch.inf)).all(), _BAD_BOXES)


def _assert_labels_are_classes(truth: tk.GroundTruth, classes: int) -> None:
    # A uint64 label from 2^63 turns negative, and so is refused too.
    labels = truth.labels.long()
    _torch.assert_async(((labels >= 0) & (labels < classes)).all(), _BAD_LABELS)


def is_stock(owner: object, stock: type, method: str) -> bool:
    """Whether the method is torchvision's own, and not one that a user has put in its place."""
    # Not through the bound method, whose __func__ torch.compile does not see.
    if method not in owner.__dict__ and getattr(type(owner), method, None) is getattr(stock, method):
        return True
    function: Any = getattr(getattr(owner, method, None), "__func__", None)
    # accelerate wraps a forward in autocast, which changes nothing that matters here.
    return inspect.unwrap(function) is getattr(stock, method)


def require_stock(name: str, owner: object, stock: type, method: str) -> None:
    if not is_stock(owner, stock, method):
        raise ValueError(f"{name}.{method} must be {stock.__name__}'s own; this {type(owner).__name__} has another")
