"""Boxes as tuples of four vectors (x1, y1, x2, y2)."""

import triton
import triton.language as tl

from tkernels.blocks.numerics import quotient


@triton.jit
def load_boxes(pointers, step, mask, DTYPE: tl.constexpr):
    """The boxes, and which are bad. A bad or masked one comes as a point, which overlaps nothing."""
    x1 = tl.load(pointers, mask, other=0.0).to(DTYPE)
    y1 = tl.load(pointers + step, mask, other=0.0).to(DTYPE)
    x2 = tl.load(pointers + step + step, mask, other=0.0).to(DTYPE)
    y2 = tl.load(pointers + step + step + step, mask, other=0.0).to(DTYPE)
    good = (x2 >= x1) & (y2 >= y1) & ((x2 - x1) * (y2 - y1) < float("inf"))
    return (tl.where(good, x1, 0.0), tl.where(good, y1, 0.0), tl.where(good, x2, 0.0), tl.where(good, y2, 0.0)), ~good


@triton.jit
def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


@triton.jit
def common_length(box, anchor, AXIS: tl.constexpr):
    low = tl.maximum(box[AXIS][:, None], anchor[AXIS][None, :])
    high = tl.minimum(box[AXIS + 2][:, None], anchor[AXIS + 2][None, :])
    return tl.maximum(high - low, 0.0)


@triton.jit
def pairwise_iou(box, anchor, EPSILON: tl.constexpr):
    """A [boxes, anchors] tile. Rounding decides ties, so launch with enable_fp_fusion=False and keep this order."""
    overlap = common_length(box, anchor, 0) * common_length(box, anchor, 1)
    union = area(box)[:, None] + area(anchor)[None, :] - overlap
    if EPSILON != 0:
        union += EPSILON
    return tl.where(overlap > 0, quotient(overlap, union), 0.0)
