"""transformers' matcher and loss for RT-DETR, and plain torch around our solver, for images with equally many boxes."""

from collections.abc import Callable

import torch
from torch import Tensor

from tkernels.catalog import detr_eager
from tkernels.ops.detr.api import linear_assignment


def transformers_matcher() -> Callable[..., tuple[Tensor]]:
    from transformers import RTDetrConfig
    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    matcher = RTDetrHungarianMatcher(RTDetrConfig())  # type: ignore[no-untyped-call]

    def match(
        class_logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor
    ) -> tuple[Tensor]:
        targets = _targets(boxes, labels, offsets)
        matches = torch.full(class_logits.shape[:-1], -1, dtype=torch.int32)
        for layer, outputs in enumerate(_layers(class_logits, pred_boxes)):
            for image, (query, box) in enumerate(matcher(outputs, targets)):
                matches[layer, image, query] = box.int()
        return (matches.to(class_logits.device),)

    return match


def transformers_loss() -> Callable[..., Tensor]:
    from transformers import RTDetrConfig
    from transformers.loss.loss_rt_detr import RTDetrLoss

    config = RTDetrConfig(weight_loss_vfl=1.0, weight_loss_bbox=1.0, weight_loss_giou=1.0)
    criterion = RTDetrLoss(config)  # type: ignore[no-untyped-call]

    def loss(
        class_logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, class_loss: str
    ) -> Tensor:
        criterion.num_classes = class_logits.shape[-1]
        targets = _targets(boxes, labels, offsets)
        terms = [term for layer in _layers(class_logits, pred_boxes) for term in criterion(layer, targets).values()]
        return torch.stack(terms).view(len(class_logits), -1).sum(1)

    return loss


def stacked_torch() -> Callable[..., Tensor]:
    """What stacking the layers and solving on the device give, without a kernel for the costs or the losses."""

    def loss(
        class_logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, class_loss: str
    ) -> Tensor:
        cost = detr_eager.costs(class_logits, pred_boxes, boxes, labels, offsets)
        # The benchmark also calls this with its launches held back, and torch must not index with what is unwritten.
        matches = linear_assignment(cost).clamp(-1, cost.shape[-2] - 1)
        return detr_eager.detr_loss(class_logits, pred_boxes, boxes, labels, offsets, matches, class_loss=class_loss)

    return loss


def _layers(class_logits: Tensor, pred_boxes: Tensor) -> list[dict[str, Tensor]]:
    return [{"logits": logits, "pred_boxes": boxes} for logits, boxes in zip(class_logits, pred_boxes, strict=True)]


def _targets(boxes: Tensor, labels: Tensor, offsets: Tensor) -> list[dict[str, Tensor]]:
    low, high = boxes.chunk(2, -1)
    centred = torch.cat([(low + high) / 2, high - low], -1)
    images = zip(centred.chunk(len(offsets) - 1), labels.chunk(len(offsets) - 1), strict=True)
    return [{"boxes": own_boxes, "class_labels": own_labels} for own_boxes, own_labels in images]
