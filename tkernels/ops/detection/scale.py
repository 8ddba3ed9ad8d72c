"""Stop for boxes and anchors of which one is in pixels and the other in fractions of the image.

Overlaps cannot tell, as a valid batch of tiny boxes has none either. Each rule needs the whole batch to look wrong.
`kernels/scale.py` is the twin of this.
"""

from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.values import reject
from tkernels.ops.detection.options import MAX_FRACTION, MIN_PIXELS, SAMPLED_ANCHORS

_BOXES_IN_PIXELS = f"no anchor reaches past {MAX_FRACTION:g}: the boxes are in pixels, and the anchors are not"
_ANCHORS_IN_PIXELS = f"no box reaches past {MAX_FRACTION:g}: the anchors are in pixels, and the boxes are not"


def checked_scale(boxes: Tensor, owned: Tensor, anchors: Tensor) -> Tensor:
    """Use the result in place of `boxes`, of which the `owned` rows are no padding. `anchors` are not expanded."""
    corners = boxes.to(acc_dtype(boxes.dtype))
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
