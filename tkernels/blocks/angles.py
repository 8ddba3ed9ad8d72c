"""An arctangent. The interpreter has no libdevice."""

import math

import triton
import triton.language as tl

from tkernels.blocks.numerics import quotient

EIGHTH_TURN = tl.constexpr(math.pi / 4)
TAN_SIXTEENTH_TURN = tl.constexpr(math.sqrt(2) - 1)


@triton.jit
def atan2(y, x):
    """The angle of the point (x, y), or 0 at the origin. Symmetry leaves a series in a tangent of at most 0.42."""
    TERMS: tl.constexpr = 21 if x.dtype == tl.float64 else 9
    eighth = tl.full((), EIGHTH_TURN, x.dtype)
    near, far = tl.minimum(tl.abs(x), tl.abs(y)), tl.maximum(tl.abs(x), tl.abs(y))
    is_steep = near > far * TAN_SIXTEENTH_TURN
    tangent = quotient(tl.where(is_steep, near - far, near), tl.where(is_steep, near + far, tl.where(far == 0, 1, far)))
    series = tl.full(x.shape, 1 / (2 * TERMS + 1), x.dtype)
    for n in tl.static_range(TERMS - 1, 0, -1):
        series = 1 / (2 * n + 1) - series * (tangent * tangent)
    angle = tangent - tangent * (series * (tangent * tangent)) + tl.where(is_steep, eighth, 0.0)
    angle = tl.where(tl.abs(y) > tl.abs(x), 2 * eighth - angle, angle)
    angle = tl.where(x < 0, 4 * eighth - angle, angle)
    return tl.where(y < 0, -angle, angle)
