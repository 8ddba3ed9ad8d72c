import triton
import triton.language as tl

from tkernels.blocks.numerics import at_least


@triton.jit
def label_sign(label):
    """+1, -1, or NaN for a bad label, which then reaches the loss and the slope by itself."""
    return tl.where(label == 1, 1.0, tl.where((label == 0) | (label == -1), -1.0, float("nan")))


@triton.jit
def terms(score, label, margin, FLAGS: tl.constexpr):
    """Loss max(0, margin - sign * score), or its square, and the slope, which is 0 at the kink."""
    sign = label_sign(label).to(score.dtype)
    gap = margin - sign * score
    loss = at_least(gap, 0.0)
    if FLAGS.squared:
        return loss * loss, -2 * sign * loss
    else:
        return loss, -sign * (gap > 0).to(score.dtype)
