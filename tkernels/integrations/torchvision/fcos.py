"""FCOS keeps its own matching, which does not wait for the device. Its head's three losses are ops of tkernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.fcos import FCOS, FCOSHead

import tkernels as tk
from tkernels.integrations.torchvision.stock import require_stock
from tkernels.integrations.torchvision.targets import (
    Target,
    assert_boxes_have_area,
    assert_labels_are_classes,
    truth_of,
)


def require_supported(model: Any) -> None:
    require_stock("model.head", model.head, FCOSHead, "compute_loss")


def compute_loss(
    model: Any,
    targets: Sequence[Target],
    head_outputs: dict[str, Tensor],
    anchors: list[Tensor],
    num_anchors_per_level: list[int],
) -> dict[str, Tensor]:
    require_supported(model)
    truth, logits, distances = truth_of(targets), head_outputs["cls_logits"], head_outputs["bbox_regression"]
    # Before the losses, which see only the labels that are matched, and take -1 for background.
    assert_labels_are_classes(truth, logits.shape[-1])
    assert_boxes_have_area(truth)
    matches = torch.stack(FCOS.compute_loss(_MatchingOnly(model), targets, {}, anchors, num_anchors_per_level))
    positive = matches >= 0
    count = positive.sum().clamp(min=1)

    # The background reads a last row that is added for it.
    row = torch.where(positive, truth.offsets[:-1, None] + matches, -1)
    labels = functional.pad(truth.labels.long(), (0, 1), value=-1)[row]
    boxes = functional.pad(truth.boxes.detach(), (0, 0, 0, 1))[row]

    coder, stacked = model.head.box_coder, torch.stack(anchors)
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
