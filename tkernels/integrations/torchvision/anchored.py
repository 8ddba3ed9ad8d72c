"""SSD and RetinaNet, whose matching and losses are ops of tkernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.retinanet import RetinaNetClassificationHead, RetinaNetHead, RetinaNetRegressionHead
from torchvision.models.detection.ssd import SSD

import tkernels as tk
from tkernels.integrations.torchvision.stock import require_stock
from tkernels.integrations.torchvision.targets import Target, assert_boxes_have_area, truth_of

_DISTANCES, _OVERLAPS = ("l1", "smooth_l1"), ("giou", "diou", "ciou")
_MOST_GROWTH = math.log(1000 / 16)


def require_supported(model: Any) -> None:
    _matching(model)
    _loss_for(model)


def compute_loss(
    model: Any,
    targets: Sequence[Target],
    head_outputs: dict[str, Tensor],
    anchors: list[Tensor],
    matched_idxs: list[Tensor] | None = None,
) -> dict[str, Tensor]:
    truth, stacked, matching = truth_of(targets), torch.stack(anchors), _matching(model)
    # Whoever calls SSD's compute_loss may bring matches. Its forward brings none for hidden targets.
    matches = torch.stack(matched_idxs) if matched_idxs else tk.match_boxes(truth, stacked, **matching)
    predictions = head_outputs["cls_logits"], head_outputs["bbox_regression"]
    classification, regression = _loss_for(model)(*predictions, matches, truth, stacked)
    # After the losses, whose own checks, if they are on, can say more.
    assert_boxes_have_area(truth)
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
    classes, boxes = model.head.classification_head, model.head.regression_head
    require_stock("model.head.classification_head", classes, RetinaNetClassificationHead, "compute_loss")
    require_stock("model.head.regression_head", boxes, RetinaNetRegressionHead, "compute_loss")
    box_loss = boxes._loss_type
    if box_loss not in _DISTANCES + _OVERLAPS:
        offered = ", ".join(map(repr, _DISTANCES + _OVERLAPS))
        raise ValueError(f"the box loss of model.head.regression_head must be one of {offered}; got {box_loss!r}")
    weights = _box_weights("model.head.regression_head.box_coder", boxes.box_coder)
    if box_loss in _OVERLAPS and not math.isclose(boxes.box_coder.bbox_xform_clip, _MOST_GROWTH):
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
