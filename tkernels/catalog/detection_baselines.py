"""torchvision's own matching and losses, without a network in front of them, for images with equally many boxes."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.detection_eager import BOXES_PER_IMAGE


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
