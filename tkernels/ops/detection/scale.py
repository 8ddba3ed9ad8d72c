"""Warn of boxes and anchors at different scales, such as pixels against fractions of the image."""

import itertools
import warnings

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.ops.detection.reference.geometry import pairwise_iou

# Not 0: whatever is given in fractions lies within the first pixel, and so still touches what covers that.
LEAST_IOU = 1e-3


@torch.library.custom_op("tkernels::check_scale", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def checked(matches: Tensor, boxes: Tensor, offsets: Tensor, anchors: Tensor) -> Tensor:
    """Use the result in place of `matches`: under torch.compile, that is what keeps the check in the graph."""
    dtype = wide(torch.promote_types(boxes.dtype, anchors.dtype))
    starts = offsets.tolist()
    # Lazily, since the first box nearly always settles it.
    peaks = (
        pairwise_iou(box[None].to(dtype), own_anchors.to(dtype), 0.0).max()
        for own_anchors, (first, end) in zip(anchors, itertools.pairwise(starts), strict=True)
        for box in boxes[first:end]
    )
    if matches.numel() and starts[0] < starts[-1] and all(peak < LEAST_IOU for peak in peaks):
        warnings.warn(
            f"no box of this batch overlaps any anchor by an IoU of {LEAST_IOU}. The coordinates of anchors run from "
            f"{anchors.amin().item():g} to {anchors.amax().item():g}: are truth.boxes at the same scale?",
            stacklevel=1,
        )
    return matches.clone()


checked.register_fake(lambda matches, *rest: torch.empty_like(matches))
