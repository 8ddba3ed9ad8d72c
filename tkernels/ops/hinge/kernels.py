import triton
import triton.language as tl

from tkernels.blocks.flat import has_part, part_lanes
from tkernels.blocks.numerics import at_least, given, wide_scalar, widen
from tkernels.blocks.reduction import averaged, store_partial
from tkernels.blocks.strided import load, times
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.tilings import STREAMING


@triton.jit
def label_sign(label):
    """+1, -1, or NaN for a bad label, which then reaches the loss and the slope by itself."""
    return tl.where(label == 1, 1.0, tl.where((label == 0) | (label == -1), -1.0, float("nan")))


@triton.jit
def hinge_terms(score, sign, margin, SQUARED: tl.constexpr):
    """Loss max(0, margin - sign * score), or its square, and the slope, which is 0 at the kink."""
    gap = margin - sign * score
    loss = at_least(gap, 0.0)
    if SQUARED:
        slope = -2 * sign * loss
        loss *= loss
    else:
        slope = -sign * (gap > 0).to(score.dtype)
    return loss, slope


@triton.jit
def pack_slope(slope):
    """-1, 0, 1 and NaN all survive in the high byte of a float16."""
    return (slope.to(tl.float16).to(tl.uint16, bitcast=True) >> 8).to(tl.uint8)


@triton.jit
def unpack_slope(byte):
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def hinge(
    scores,
    labels,
    weights,
    upstream,
    losses,
    partials,
    slopes,
    grads,
    count,
    sizes,
    margin: tl.float64,
    margin_pointer,
    scale: tl.float64,
    divisor: tl.float64,
    divisor_pointer,
    SQUARED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One pass that stores whichever of `losses`, `partials`, `slopes` and `grads` it is given."""
    total = wide_scalar(0, scores[0])
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            score = widen(load(scores, position, sizes, mask))
            sign = label_sign(widen(load(labels, position, sizes, mask))).to(score.dtype)
            loss, slope = hinge_terms(score, sign, given(margin, margin_pointer, score.dtype), SQUARED)
            if slopes is not None:
                tl.store(slopes + position, pack_slope(slope), mask)
            if weights is not None:
                weight = load(weights, position, sizes, mask).to(score.dtype)
                loss, slope = weight * loss, weight * slope
            if grads is not None:
                factor = averaged(wide_scalar(scale, grads), divisor, divisor_pointer)
                tl.store(grads + position, times(slope * factor, upstream, position, sizes, mask), mask)
            if losses is not None:
                tl.store(losses + position, loss, mask)
            total += tl.sum(tl.where(mask, loss, 0.0))
    if partials is not None:
        store_partial(partials, total, divisor, divisor_pointer)


@triton.jit
def hinge_from_slopes(
    slopes, weights, upstream, grads, count, sizes, divisor: tl.float64, divisor_pointer, BLOCK: tl.constexpr
):
    """The backward reads one saved byte in place of a score and a label."""
    factor = averaged(wide_scalar(1, grads), divisor, divisor_pointer)
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            slope = unpack_slope(tl.load(slopes + position, mask)).to(factor.dtype)
            slope = times(slope, weights, position, sizes, mask)
            tl.store(grads + position, times(slope * factor, upstream, position, sizes, mask), mask)


HINGE = Kernel(hinge, STREAMING)
FROM_SLOPES = Kernel(hinge_from_slopes, STREAMING)
