"""Boxes as tuples of four vectors (x1, y1, x2, y2), and the arctangent of their aspect: the interpreter has none."""

import math

from tkernels._triton import tl, triton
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


EIGHTH_TURN = tl.constexpr(math.pi / 4)
TAN_SIXTEENTH_TURN = tl.constexpr(math.sqrt(2) - 1)


@triton.jit
def atan2(y, x):
    """The angle of the point (x, y), or 0 at the origin. Symmetry leaves a series in a tangent of at most 0.42."""
    TERMS: tl.constexpr = 21 if x.dtype == tl.float64 else 9
    eighth = tl.full((), EIGHTH_TURN, x.dtype)
    near = tl.minimum(tl.abs(x), tl.abs(y))
    far = tl.maximum(tl.abs(x), tl.abs(y))
    is_steep = near > far * TAN_SIXTEENTH_TURN
    tangent = quotient(tl.where(is_steep, near - far, near), tl.where(is_steep, near + far, tl.where(far == 0, 1, far)))
    series = tl.full(x.shape, 1 / (2 * TERMS + 1), x.dtype)
    for n in tl.static_range(TERMS - 1, 0, -1):
        series = 1 / (2 * n + 1) - series * (tangent * tangent)
    angle = tangent - tangent * (series * (tangent * tangent)) + tl.where(is_steep, eighth, 0.0)
    angle = tl.where(tl.abs(y) > tl.abs(x), 2 * eighth - angle, angle)
    angle = tl.where(x < 0, 4 * eighth - angle, angle)
    return tl.where(y < 0, -angle, angle)
