from tkernels._triton import tl, triton
from tkernels.blocks.numerics import at_least


@triton.jit
def is_bad_target(label):
    return (tl.abs(label) != 1) & (label != 0)


@triton.jit
def loss_and_grad(score, label, margin, FLAGS: tl.constexpr):
    """Loss max(0, margin - sign * score), or its square, and the gradient, which is 0 at the kink."""
    sign = tl.where(label == 1, 1.0, -1.0).to(score.dtype)
    gap = margin - sign * score
    loss = at_least(gap, 0.0)
    if FLAGS.squared:
        return loss * loss, -2 * sign * loss
    else:
        return loss, -sign * (gap > 0).to(score.dtype)
