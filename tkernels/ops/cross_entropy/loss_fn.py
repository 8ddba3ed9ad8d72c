"""One formula for every kind of target.

A target puts t = weight * ((1 - smoothing) * y + smoothing / classes) on each class, where y is one-hot or a
probability. With logits z, their logsumexp s, and T the sum of t,

    loss = sum(t * (s - z)) + z_loss * s^2
    dloss/dz = (T * softmax(z) - t) + 2 * z_loss * s * softmax(z)

The stats are `row_max` and `rest`, as in `blocks.softmax`, and two sums that leave out a label's own share:
`target_sum`, and `gap_sum` = sum(t * (row_max - z)), whose terms never cancel.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import log1p, quotient
from tkernels.blocks.softmax import absorb, excess, exp_below, no_logits
from tkernels.templates.rows.kernels.records import LossFn, where_label


@triton.jit
def add_gap(gap_sum, target, gap):
    """A class that the target leaves out costs nothing, even if its logit is -inf."""
    return tl.where(target == 0, gap_sum, gap_sum + target * gap)


@triton.jit
def weighted_targets(tile, numbers, FLAGS: tl.constexpr):
    """Each class's t apart from a label's share, or a scalar 0 if there is none."""
    _, on_target, spread = numbers
    if FLAGS.soft or FLAGS.spread:
        targets = tl.broadcast_to(spread, tile.mask.shape)
        if FLAGS.soft:
            targets += on_target * tile.other
        return tl.where(tile.mask, targets * tile.weights, 0.0)
    else:
        return tl.zeros((), spread.dtype)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    lowest, rest = no_logits(ROWS, DTYPE)
    return lowest, rest, tl.zeros_like(rest), tl.zeros_like(rest)


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    targets = weighted_targets(tile, numbers, FLAGS)
    zero = tl.zeros((), tile.z.dtype)
    if FLAGS.spread and not FLAGS.soft:
        # This ties the targets to the threads that hold their logits. A NaN spoils the row either way.
        targets = tl.where(tile.z != tile.z, tile.z, targets)
    return tile.z, zero, targets, zero


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    old_max, old_rest, target_sum, gap_sum = stats
    maxima, rests, targets, gaps = others
    row_max, rest = absorb(old_max, old_rest, maxima, rests)
    if FLAGS.soft or FLAGS.spread:
        gap_sum = add_gap(gap_sum, target_sum, row_max - old_max)
        gap_sum += tl.sum(add_gap(gaps, targets, row_max[:, None] - maxima), 1)
        target_sum += tl.sum(targets, 1)
    return row_max, rest, target_sum, gap_sum


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    row_max, rest, target_sum, gap_sum = stats
    z_loss, on_target, _ = numbers
    label_target = label.weight * on_target
    log_sum = log1p(rest)
    target_sum += label_target
    cross_entropy = target_sum * log_sum + add_gap(gap_sum, label_target, row_max - label.logit)
    lse = row_max + log_sum
    return (cross_entropy, z_loss * lse * lse), (row_max, rest, target_sum)


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    """The label's p - 1 cancels first: before the small z-loss joins it, and before anything is rounded to 16 bits."""
    row_max, rest, target_sum = saved
    z_loss, on_target, _ = numbers
    targets = weighted_targets(tile, numbers, FLAGS)
    targets = where_label(on_label, targets + (label_weight * on_target)[:, None], targets)
    powers = exp_below(tile.z, row_max[:, None])
    sum_exp = 1 + rest
    grads = excess(powers, rest[:, None], target_sum[:, None], targets) * quotient(factors[0], sum_exp)[:, None]
    if FLAGS.z_loss:
        grads += powers * quotient(2 * z_loss * factors[1] * (row_max + log1p(rest)), sum_exp)[:, None]
    return grads


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=4)
