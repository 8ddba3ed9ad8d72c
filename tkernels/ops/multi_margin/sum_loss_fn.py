"""The sum of every rival's gap, max(0, margin - the label's score + the rival's), over the class count.

The stats are the sums of the rivals' gradients and of their losses. The label's own gradient is minus the first.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import at_least, quotient
from tkernels.templates.rows.kernels.records import LossFn, where_label


@triton.jit
def hinge(score, head_start, FLAGS: tl.constexpr):
    """A rival's gradient and loss. One of -inf costs 0, even against a label of -inf."""
    gap = tl.where(score == float("-inf"), 0.0, at_least(head_start + score, 0.0))
    if FLAGS.squared:
        return 2 * gap, tl.fma(gap, gap, tl.zeros_like(gap))
    else:
        return (gap > 0).to(gap.dtype), gap


@triton.jit
def rivals(tile, label):
    """The scores, with -inf in the label's place."""
    return tl.where(tile.column == label.column.to(tile.column.dtype)[:, None], float("-inf"), tile.z)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return tl.zeros((ROWS,), DTYPE), tl.zeros((ROWS,), DTYPE)


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    return hinge(rivals(tile, label), (numbers[0] - label.logit)[:, None], FLAGS)


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    return stats[0] + tl.sum(others[0], 1), stats[1] + tl.sum(others[1], 1)


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    grad_sum, loss_sum = stats
    margin, classes = numbers
    gain = tl.where(loss_sum == loss_sum, quotient(label.weight, classes), loss_sum)
    return (gain * loss_sum, tl.zeros_like(gain)), (margin - label.logit, grad_sum, gain)


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    head_start, grad_sum, gain = saved
    grads = hinge(tile.z, head_start[:, None], FLAGS)[0]
    return where_label(on_label, -grad_sum[:, None], grads) * (gain * factors[0])[:, None]


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=2)
