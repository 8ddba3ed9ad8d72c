"""The second pass: a divergence between the student's p and the teacher's q, as a sum with no negative term.

With d = log(p / q), KL(q || p) is the sum of q * (e^d - 1 - d), since the p - q that this adds sum to 0. For near-equal
models the usual q * -d are of order d and cancel to order d^2. These are of order d^2 each, and an error in a
normaliser enters only squared.

The stats are three sums: the divergence, and two that its gradients need.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import exp_remainder, flushed_exp, quotient
from tkernels.blocks.softmax import excess, exp_below, neg_log_prob
from tkernels.ops.distill import normalisers
from tkernels.ops.distill.normalisers import teacher_logits, tempered_exp
from tkernels.templates.rows.kernels.records import LossFn, where_label

# Up to here a log-ratio takes the series.
NEAR = tl.constexpr(0.5)


@triton.jit
def difference(p, q, d):
    """p - q, also where they are close."""
    return tl.where(tl.abs(d) < NEAR, q * (d + exp_remainder(d)), p - q)


@triton.jit
def kl_terms(a, b, d):
    """Of KL(a || b), with d = log(b / a). An `a` that has underflowed still costs inf where b is truly 0."""
    a_d = tl.where(a == 0, tl.where(d == float("-inf"), d, 0.0), a * d)
    return tl.where(tl.abs(d) < NEAR, a * exp_remainder(d), (b - a) - a_d)


@triton.jit
def distributions(tile, normalisers, numbers, FLAGS: tl.constexpr):
    """p, q and d. The logits are subtracted first, which is exact where they are close."""
    row_max, top, teacher_max, teacher_top, log_ratio = [x[:, None] for x in normalisers[:5]]
    z = tile.z
    t = teacher_logits(tile, FLAGS)
    d = tl.fma(tl.where(z == t, 0.0, z - t) - (row_max - teacher_max), numbers[0], log_ratio)
    return tempered_exp(z, row_max, numbers[0]) * top, tempered_exp(t, teacher_max, numbers[0]) * teacher_top, d


@triton.jit
def shares(numbers):
    """beta and 1 - beta."""
    return quotient(numbers[1], 1 + numbers[1]), quotient(tl.full((), 1, numbers[1].dtype), 1 + numbers[1])


@triton.jit
def mixture_ratios(d, numbers):
    """log(m / p) and log(m / q), for m = beta * q + (1 - beta) * p. The one nearer 0 gives the other."""
    beta, complement = shares(numbers)
    own, other = tl.where(d > 0, complement, beta), tl.where(d > 0, beta, complement)
    gap = tl.minimum(tl.abs(d), 1e4)
    power = flushed_exp(-gap)
    drop = tl.where(gap < NEAR, exp_remainder(-gap) - gap, power - 1)
    of_larger = tl.fma(other, power, own)
    is_near_smaller = of_larger * of_larger < power
    step = drop * tl.where(is_near_smaller, -own / power, other)
    ratio = tl.maximum(tl.where(step < -0.5, of_larger, 1 + step), 1e-37)
    # As in log1p, what rounding the ratio has lost is its own logarithm.
    nearer = tl.log(ratio) + tl.where(tl.abs(step) > 0.5, 0.0, step - (ratio - 1))
    over_larger = tl.where(is_near_smaller, nearer - gap, nearer)
    over_smaller = tl.where(is_near_smaller, nearer, nearer + gap)
    return tl.where(d > 0, over_larger, over_smaller), tl.where(d > 0, over_smaller, over_larger)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    zero = tl.zeros((ROWS,), DTYPE)
    return zero, zero, zero


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    p, q, d = distributions(tile, numbers[3:], numbers, FLAGS)
    zero = tl.zeros((), p.dtype)
    if FLAGS.divergence == "kl":
        return kl_terms(q, p, d), zero, zero
    elif FLAGS.divergence == "reverse_kl":
        return kl_terms(p, q, -d), zero, zero
    elif FLAGS.divergence == "jsd":
        beta, complement = shares(numbers)
        over_p, over_q = mixture_ratios(d, numbers)
        mixture = tl.fma(q, beta, complement * p)
        return kl_terms(q, mixture, over_q), kl_terms(p, mixture, over_p), zero
    else:
        # With sign = sign(p - q), the sums of p * (1 - sign) and p * (1 + sign) keep a confident token's gradients.
        tied = tl.where(d == 0, p, 0.0)
        return tl.abs(difference(p, q, d)), tl.where(d < 0, 2 * p, tied), tl.where(d > 0, 2 * p, tied)


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    total, first, second = stats
    if FLAGS.divergence == "jsd" or FLAGS.divergence == "tvd":
        first += tl.sum(others[1], 1)
    if FLAGS.divergence == "tvd":
        second += tl.sum(others[2], 1)
    return total + tl.sum(others[0], 1), first, second


@triton.jit
def blended(soft, hard, hard_weight):
    """At a weight of 1, even an infinite divergence has no share."""
    return tl.where(hard_weight == 1, 0.0, (1 - hard_weight) * soft) + hard_weight * hard


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    loss, first, second = stats
    normalisers = numbers[3:]
    if FLAGS.divergence == "reverse_kl":
        first = loss
    elif FLAGS.divergence == "jsd":
        beta, complement = shares(numbers)
        loss = beta * loss + complement * first
    elif FLAGS.divergence == "tvd":
        loss *= 0.5
    if FLAGS.hard_weight:
        loss = blended(loss, neg_log_prob(label.logit, normalisers[0], normalisers[5]), numbers[2])
    sums = first, second
    return (loss, tl.zeros_like(loss)), normalisers + sums


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    p, q, d = distributions(tile, saved, numbers, FLAGS)
    first, second = saved[6][:, None], saved[7][:, None]
    if FLAGS.divergence == "kl":
        grads = difference(p, q, d)
    elif FLAGS.divergence == "reverse_kl":
        grads = p * tl.where(p == 0, 0.0, d - first)
    elif FLAGS.divergence == "jsd":
        grads = -shares(numbers)[1] * p * (mixture_ratios(d, numbers)[0] + first)
    else:
        grads = 0.5 * p * tl.where(d > 0, first, tl.where(d < 0, -second, 0.5 * (first - second)))
    grads *= numbers[0]
    if FLAGS.hard_weight:
        rest = saved[5][:, None]
        one_hot = where_label(on_label, 1.0, tl.zeros_like(p))
        top = quotient(tl.full(rest.shape, 1, rest.dtype), 1 + rest)
        grads = blended(grads, excess(exp_below(tile.z, saved[0][:, None]), rest, 1.0, one_hot) * top, numbers[2])
    return grads * factors[0][:, None]


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=3, before=normalisers.LOSS_FN)
