from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments


class GroundTruth(NamedTuple):
    """The boxes of a batch of N images, stacked.

    Attributes:
        boxes: [R, 4] floats as (x1, y1, x2, y2). A box without area is allowed, and matches nothing.
        labels: [R] integers.
        offsets: [N + 1] integers. Image n owns rows offsets[n] up to offsets[n + 1], which may be none. Rows
            before the first offset and from the last are padding, so the tensors can keep one size for a CUDA graph.
    """

    boxes: Tensor
    labels: Tensor
    offsets: Tensor

    @classmethod
    def from_lists(cls, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> "GroundTruth":
        """Stack one [K, 4] tensor of boxes and one [K] tensor of labels for each image, without a host sync.

        Example:
            >>> boxes = [torch.tensor([[0.0, 0.0, 4.0, 4.0]]), torch.empty(0, 4)]
            >>> tk.GroundTruth.from_lists(boxes, [torch.tensor([7]), torch.empty(0, dtype=torch.long)]).offsets
            tensor([0, 1, 1])
        """
        if len(boxes) != len(labels):
            raise ValueError(f"boxes and labels must list the same images; got {len(boxes)} and {len(labels)}")
        if len(boxes) == 0:
            raise ValueError("boxes and labels must list at least one image; got none")
        offsets = [0]
        for image, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
            require_boxes_and_labels(f"boxes[{image}]", own_boxes, f"labels[{image}]", own_labels, boxes[0], "boxes[0]")
            offsets.append(offsets[-1] + own_boxes.shape[0])
        starts = torch.tensor(offsets, device="cpu").to(boxes[0].device, non_blocking=True)
        return GroundTruth(torch.cat(list(boxes)), torch.cat(list(labels)), starts)


def require_boxes_and_labels(
    boxes_name: str, boxes: Tensor, labels_name: str, labels: Tensor, same_device_as: Tensor, whose: str
) -> None:
    arguments.require_tensor(boxes_name, boxes, arguments.FLOATS, same_device_as, whose)
    arguments.require_tensor(labels_name, labels, arguments.INTEGERS, same_device_as, whose)
    arguments.require_corners(boxes_name, boxes)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"{boxes_name} must have shape [boxes, 4]; got {list(boxes.shape)}")
    if not arguments.same_shape(labels.shape, boxes.shape[:1]):
        raise ValueError(f"{labels_name} must have shape [{boxes.shape[0]}], one per box; got {list(labels.shape)}")
