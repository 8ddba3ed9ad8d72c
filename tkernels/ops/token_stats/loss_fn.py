"""The statistics of p = softmax(z), each taken about the row's maximum so that a confident token keeps its digits.

With gap = z - row_max and mean_gap = sum(p * gap), the entropy is log1p(rest) - mean_gap. For `grad_outputs` g, h
and s of the label's log-probability, the entropy and the logsumexp,

    dz = g * (one_hot - p) + p * (s - h * (gap - mean_gap))

The stats are `row_max` and `rest`, as in `blocks.softmax`, the sum of exp(gap) * gap, the rest of the squares, the
argmax with its logit, the sum of z and the class count. One that is not wanted stays as it starts. The argmax goes by
the logits as a matmul rounded them, so that a token's label cannot break a tie.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import log1p, quotient
from tkernels.blocks.softmax import excess, exp_below, neg_log_prob, no_logits, with_powers
from tkernels.templates.rows.kernels.records import LossFn, where_label

NO_CLASS = tl.constexpr(2**30)


@triton.jit
def finite_gap(z, row_max):
    """So far down, exp(gap) is 0 in any type, and its product with the gap no NaN."""
    return tl.maximum(z - row_max, -1e4)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    lowest, rest = no_logits(ROWS, DTYPE)
    zero = tl.zeros_like(rest)
    return lowest, rest, zero, rest, tl.full((ROWS,), NO_CLASS, DTYPE), lowest, zero, zero


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    zero = tl.zeros((), tile.z.dtype)
    column = tile.column if FLAGS.argmax else zero
    logit = tl.where(tile.mask, tile.z, 0.0) if FLAGS.mean_logit else zero
    count = tile.mask.to(zero.dtype) if FLAGS.mean_logit else zero
    return tile.z, zero, zero, zero, column, tile.rounded if FLAGS.argmax else zero, logit, count


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    old_max, rest, gap_sum, square_rest, argmax, best, logit_sum, count = stats
    maxima, rests, gap_sums, square_rests, columns, bests, logit_sums, counts = others
    row_max = tl.maximum(old_max, tl.max(maxima, 1))
    shrink, powers = exp_below(old_max, row_max), exp_below(maxima, row_max[:, None])
    if FLAGS.entropy:
        gaps = finite_gap(maxima, row_max[:, None])
        if len(rests.shape):
            gaps = tl.fma(gaps, 1 + rests, gap_sums)
        below = tl.sum(tl.fma(powers, gaps, tl.zeros_like(gaps)), 1)
        gap_sum = tl.fma(shrink, tl.fma(finite_gap(old_max, row_max), 1 + rest, gap_sum), below)
    if FLAGS.log_sum_squares:
        squares = tl.fma(powers, powers, tl.zeros_like(powers))
        square_rest = with_powers(square_rest, shrink * shrink, squares, square_rests)
    if FLAGS.argmax:
        # A tile's columns are integers until its lowest is known, as converting each would cost an exponential's time.
        old_best = best
        best = tl.maximum(best, tl.max(bests, 1))
        lowest = tl.min(tl.where(bests == best[:, None], columns, NO_CLASS), 1).to(argmax.dtype)
        lowest += 0.0 if len(rests.shape) else numbers[0]
        argmax = tl.minimum(tl.where(old_best == best, argmax, NO_CLASS), lowest)
    if FLAGS.mean_logit:
        logit_sum, count = logit_sum + tl.sum(logit_sums, 1), count + tl.sum(counts, 1)
    return row_max, with_powers(rest, shrink, powers, rests), gap_sum, square_rest, argmax, best, logit_sum, count


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    row_max, rest, gap_sum, square_rest, argmax, _, logit_sum, count = stats
    is_empty = rest < -0.5
    rest = tl.where(is_empty, 0.0 if FLAGS.row_max else float("nan"), rest)
    log_sum = log1p(rest)
    mean_gap = quotient(gap_sum, 1 + rest)
    values = (
        -neg_log_prob(label.logit, row_max, rest),
        tl.zeros_like(rest),
        log_sum - mean_gap,
        log_sum if FLAGS.row_max else tl.where(label.wanted, row_max + log_sum, 0.0),
        tl.where(label.wanted & (rest == rest) & ~is_empty, argmax, -1.0),
        tl.where(label.wanted, quotient(logit_sum, count), 0.0),
        log1p(tl.where(is_empty, 0.0, square_rest)) - 2 * log_sum,
        row_max,
    )
    return values, (row_max, rest, mean_gap)


@triton.jit
def logit_grads(z, one_hot, saved, g, h, s, FLAGS: tl.constexpr):
    """The `grad_outputs` have the rank of z, and are already divided by 1 + rest."""
    row_max, rest, mean_gap = [number[:, None] for number in saved]
    powers = exp_below(z, row_max)
    grads = -excess(powers, rest, 1.0, one_hot) * g if FLAGS.log_prob else tl.zeros_like(z)
    if FLAGS.entropy:
        grads += powers * (s - h * (finite_gap(z, row_max) - mean_gap))
    elif FLAGS.logsumexp:
        grads += powers * s
    return grads


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    g, _, h, s = [quotient(factor, 1 + saved[1])[:, None] for factor in factors]
    one_hot = where_label(on_label, 1.0, tl.zeros_like(tile.z))
    return logit_grads(tile.z, one_hot, saved, g, h, s, FLAGS)


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=8)
