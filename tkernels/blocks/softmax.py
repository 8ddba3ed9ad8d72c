"""Softmax over the rows of [rows, columns] tiles of upcast logits, in which an absent lane is -inf.

A row is known by two numbers: its `row_max`, and its `rest`, the sum of exp(logit - row_max) less the 1 of one
maximum. Adding that 1 would round away all the loss of a confident row. Nor are the two folded into one logsumexp,
whose rounding would cost the probabilities a digit for each digit of the maximum.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import LOG2_E, flushed_exp, log1p, quotient, reciprocal


@triton.jit
def exp_below(value, row_max):
    """exp(value - row_max). Subtracting first is exact near the maximum, however large that is."""
    return flushed_exp(value - row_max)


@triton.jit
def no_logits(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """Those of empty rows. The maximum is finite, so that a tile of -inf adds 0 rather than NaN."""
    LOWEST: tl.constexpr = -1.7976931348623157e308 if DTYPE == tl.float64 else -3.4028234663852886e38
    return tl.full((ROWS,), LOWEST, DTYPE), tl.full((ROWS,), -1, DTYPE)


@triton.jit
def absorb(row_max, rest, logits, rests):
    """The two with a tile of logits, or of other maxima with their `rests`. A NaN goes only into the rest."""
    higher = tl.maximum(row_max, tl.max(logits, 1))
    return higher, with_powers(rest, exp_below(row_max, higher), exp_below(logits, higher[:, None]), rests)


@triton.jit
def with_powers(rest, shrink, powers, rests):
    """The rest under a new maximum, at which the old one's power is `shrink`. Single logits have scalar `rests`."""
    # The maxima are counted apart from the other terms, so that taking one of them away is exact.
    ones = (powers == 1).to(powers.dtype)
    others = powers - ones
    if len(rests.shape):
        # Left to the compiler, a product may fuse into a thread's own addition, so that threads round apart.
        others = tl.fma(powers, rests, others)
    # One reduction of pairs has half the barriers of two. In the other order, a ragged held row spills on Triton 3.8.
    maxima, below = tl.sum(tl.join(ones, others), 1).split()
    return tl.fma(rest, shrink, below) + (shrink + (maxima - 1))


@triton.jit
def neg_log_prob(logit, row_max, rest):
    """-log(softmax) of one logit in each row."""
    return (row_max - logit) + log1p(rest)


@triton.jit
def excess(powers, rest, target_sum, targets):
    """(1 + rest) * (target_sum * softmax - targets). If a maximum has all the target, the first difference is 0."""
    return (powers * target_sum - targets) - targets * rest


@triton.jit
def scaled(logits, factor):
    """A plain product could fuse into a later subtraction in one place and not in another, and so round two ways."""
    return tl.fma(logits, factor, tl.zeros((), logits.dtype))


@triton.jit
def soft_capped(z, cap):
    """cap * tanh(z / cap) and its gradient. As a base less a correction, both keep their relative accuracy.

    Every fma is spelt out, since a label's logit must round alike in its gather, in its tile and in the backward.
    """
    x = z * quotient(tl.full(cap.shape, 1, cap.dtype), cap)
    square = x * x
    # Lambert's continued fraction: tanh(x) = x / (1 + x^2 / (3 + x^2 / (5 + ...))).
    DEPTH: tl.constexpr = 9 if z.dtype == tl.float64 else 5
    above = tl.fma(x, x, (2.0 * DEPTH - 3) * (2 * DEPTH - 1))
    below = 2.0 * DEPTH - 1
    for level in tl.static_range(DEPTH - 2, 0, -1):
        rest = square * below
        above, below = tl.fma(above, 2.0 * level - 1, rest), above
    small = square < 0.5
    # Lifted so, float32's reciprocal is 0 from |x| = 18.4. That leaves no gradient where even float64's tanh is 1.
    LIFT: tl.constexpr = 2048.0
    inverse = reciprocal(tl.where(small, above, tl.fma(flushed_exp(2 * tl.abs(x)), LIFT, LIFT)))
    base = tl.where(small, z, tl.where(z < 0, -cap, cap))
    correction = tl.where(small, rest, 2 * LIFT) * inverse
    # 1 - tanh^2 would be all rounding error near the cap, where the correction is 1 - |tanh| itself.
    tanh = tl.fma(x, -correction, x)
    return tl.fma(base, -correction, base), tl.where(small, 1 - tanh * tanh, correction * (2 - correction))


@triton.jit
def roughly_capped(logit, scale, cap):
    """`soft_capped` of logit * scale in a third of the instructions, for 16-bit logits.

    The value is off by up to cap * 2^-20, which is far under their own rounding. With e = exp(2x) and r = 1 / (1 + e),
    tanh(x) = 1 - 2r, and its gradient 4 e r^2 keeps its relative accuracy at both ends.
    """
    four_e = tl.exp2(tl.fma(logit, quotient(scale * (2 * LOG2_E), cap), 2.0))
    r = reciprocal(tl.fma(four_e, 0.25, 1.0))
    # Where r is 0, e may be infinite.
    return tl.fma(r, -2 * cap, cap), tl.minimum(four_e, 2.0**70) * r * r
