"""Stack and check the targets of a training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

import tkernels as tk

Target = dict[str, Tensor]

_BAD_BOXES = "tkernels: the boxes of targets must be (x1, y1, x2, y2), finite, and have a positive width and height"
_BAD_LABELS = "tkernels: the labels of targets must be from 0 to below the class count"


def require_corners(targets: Any) -> None:
    """Before the transform, which drops the format that boxes declare. A subclass may take any kind of targets."""
    for image, target in enumerate(targets if isinstance(targets, (list, tuple)) else ()):
        boxes = target.get("boxes") if isinstance(target, dict) else None
        if isinstance(boxes, BoundingBoxes) and boxes.format != BoundingBoxFormat.XYXY:
            raise ValueError(
                f"targets[{image}]['boxes'] must have the format XYXY; got {boxes.format.name}."
                " Convert them with torchvision.transforms.v2.ConvertBoundingBoxFormat('XYXY')"
            )


def truth_of(targets: Sequence[Target]) -> tk.GroundTruth:
    boxes = [target["boxes"] for target in targets]
    # Datasets often give an image without boxes a placeholder label, which torchvision never reads.
    labels = [target["labels"] if len(target["boxes"]) else target["labels"].flatten()[:0] for target in targets]
    return tk.GroundTruth.from_lists(boxes, labels)


def assert_boxes_have_area(truth: tk.GroundTruth) -> None:
    """torchvision refuses a box without one, which the ops take."""
    sizes = truth.boxes[:, 2:] - truth.boxes[:, :2]
    torch._assert_async(((sizes > 0) & (sizes < torch.inf)).all(), _BAD_BOXES)


def assert_labels_are_classes(truth: tk.GroundTruth, classes: int) -> None:
    # A uint64 label from 2^63 turns negative, and so is refused too.
    labels = truth.labels.long()
    torch._assert_async(((labels >= 0) & (labels < classes)).all(), _BAD_LABELS)
