"""The records that users build, get back and save. Their pickles name this module, so it never moves."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments


class TokenStats(NamedTuple):
    """What `token_stats` finds for each token, with p = softmax(z). A field that was not asked for is None.

    Attributes:
        log_prob: log p at each label, in the target's shape.
        entropy: -sum(p * log p).
        logsumexp: That of z.
        argmax: The class of the largest z, as int64, and the lowest of them on ties. It is -1 where p is NaN.
        mean_logit: The mean of z.
        log_sum_squares: log(sum(p^2)).
    """

    log_prob: Tensor | None = None
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None


class LinearTeacher(NamedTuple):
    """A teacher whose logits are input @ linear_weight.T + linear_bias, scaled and capped as in `cross_entropy`.

    Its hidden size and its type may differ from the student's. Its tokens and its classes are the student's.
    """

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class TopKTeacher(NamedTuple):
    """A teacher of which only some classes of each token are known, such as its K most likely.

    Teacher and student then each have K + 1 outcomes. The last is "any other class". Without it the loss could be
    negative, and a student could lower a reverse KL by moving its mass out of the K. The teacher gives it at least
    float32's epsilon.

    A class that repeats or is out of range stops the step, as do probabilities that add up to more than 1.05. Both
    tensors may hold anything at an ignored token.

    Attributes:
        indices: [..., K] distinct classes, for K up to 1024, padded with any negative number.
        log_probs: Theirs, normalised over the whole vocabulary. Those of the padding may hold anything.
    """

    indices: Tensor
    log_probs: Tensor


class DetectionLoss(NamedTuple):
    classification: Tensor
    regression: Tensor


class DETRTerms(NamedTuple):
    classification: Tensor
    l1: Tensor
    giou: Tensor


class GroundTruth(NamedTuple):
    """The boxes of a batch of N images, stacked.

    Attributes:
        boxes: [R, 4] floats as (x1, y1, x2, y2). A box without area is allowed, and matches no anchor.
        labels: [R] integers.
        offsets: [N + 1] integers. Image n owns rows offsets[n] up to offsets[n + 1], which may be none. Rows
            before the first offset and from the last are padding, so the tensors can keep one size for a CUDA graph.
    """

    boxes: Tensor
    labels: Tensor
    offsets: Tensor

    @classmethod
    def from_lists(
        cls, boxes: Sequence[Tensor], labels: Sequence[Tensor], *, box_format: str = "xyxy"
    ) -> "GroundTruth":
        """Stack one [K, 4] tensor of boxes and one [K] tensor of labels for each image, without a host sync.

        `box_format` says what the given boxes are: "xyxy", DETR's "cxcywh", or COCO's "xywh". The last two are
        converted to corners, in float32 or wider.

        Example:
            >>> boxes = [torch.tensor([[0.0, 0.0, 4.0, 4.0]]), torch.empty(0, 4)]
            >>> tk.GroundTruth.from_lists(boxes, [torch.tensor([7]), torch.empty(0, dtype=torch.long)]).offsets
            tensor([0, 1, 1])
        """
        if box_format not in ("xyxy", "cxcywh", "xywh"):
            raise ValueError(f"box_format must be one of 'xyxy', 'cxcywh', 'xywh'; got {box_format!r}")
        if len(boxes) != len(labels):
            raise ValueError(f"boxes and labels must list the same images; got {len(boxes)} and {len(labels)}")
        if len(boxes) == 0:
            raise ValueError("boxes and labels must list at least one image; got none")
        offsets = [0]
        for image, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
            arguments.require_box_format(f"boxes[{image}]", own_boxes, box_format)
            require_boxes_and_labels(f"boxes[{image}]", own_boxes, f"labels[{image}]", own_labels, boxes[0], "boxes[0]")
            offsets.append(offsets[-1] + own_boxes.shape[0])
        starts = torch.tensor(offsets, device="cpu").to(boxes[0].device, non_blocking=True)
        return GroundTruth(_corners(torch.cat(list(boxes)), box_format), torch.cat(list(labels)), starts)


def _corners(boxes: Tensor, box_format: str) -> Tensor:
    if box_format == "xyxy":
        return boxes
    point, size = boxes.to(arguments.acc_dtype(boxes.dtype)).chunk(2, -1)
    if box_format == "xywh":
        return torch.cat([point, point + size], -1)
    return torch.cat([point.sub(size, alpha=0.5), point.add(size, alpha=0.5)], -1)


def require_boxes_and_labels(
    boxes_name: str, boxes: Tensor, labels_name: str, labels: Tensor, same_device_as: Tensor, whose: str
) -> None:
    arguments.require_tensor(boxes_name, boxes, arguments.FLOATS, same_device_as, whose)
    arguments.require_tensor(labels_name, labels, arguments.INTEGERS, same_device_as, whose)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"{boxes_name} must have shape [boxes, 4]; got {list(boxes.shape)}")
    if not arguments.same_shape(labels.shape, boxes.shape[:1]):
        raise ValueError(f"{labels_name} must have shape [{boxes.shape[0]}], one per box; got {list(labels.shape)}")
