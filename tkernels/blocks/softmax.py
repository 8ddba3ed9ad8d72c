"""Softmax over the rows of [rows, columns] tiles of widened logits, in which an absent lane is -inf.

A row is known by two numbers: its `peak`, the largest logit, and its `rest`, the sum of exp(logit - peak) less the 1
of one peak. Adding that 1 would round away all the loss of a confident row. Nor are the two folded into one logsumexp,
whose rounding would cost the probabilities a digit for each digit of the peak.
"""

import triton
import triton.language as tl

from tkernels.blocks.numerics import flushed_exp, log1p


@triton.jit
def exp_below(value, peak):
    """exp(value - peak). Subtracting first is exact near the peak, however large that is."""
    return flushed_exp(value - peak)


@triton.jit
def no_logits(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """The peak and rest of empty rows. The peak is finite, so that a tile of -inf adds 0 rather than NaN."""
    LOWEST: tl.constexpr = -1.7976931348623157e308 if DTYPE == tl.float64 else -3.4028234663852886e38
    return tl.full((ROWS,), LOWEST, DTYPE), tl.full((ROWS,), -1, DTYPE)


@triton.jit
def absorb(peak, rest, logits, rests):
    """The peak and rest with a tile of logits, or of other peaks with their `rests`. A NaN goes only into the rest."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    shrink, powers = exp_below(peak, higher), exp_below(logits, higher[:, None])
    # The peaks are counted apart from the other terms, so that taking one of them away is exact.
    ones = (powers == 1).to(powers.dtype)
    others = powers - ones
    if rests is not None:
        # Left to the compiler, a product may fuse into a thread's own addition, so that threads round apart.
        others = tl.fma(powers, rests, others)
    # One reduction of pairs has half the barriers of two. In the other order, a ragged held row spills on Triton 3.8.
    peaks, below = tl.sum(tl.join(ones, others), 1).split()
    return higher, tl.fma(rest, shrink, below) + (shrink + (peaks - 1))


@triton.jit
def surprise(logit, peak, rest):
    """-log(softmax) of one logit in each row."""
    return (peak - logit) + log1p(rest)


@triton.jit
def excess(powers, rest, mass, masses):
    """(1 + rest) * (mass * softmax - masses). Where a peak has all the mass, the first difference is exactly 0."""
    return (powers * mass - masses) - masses * rest
