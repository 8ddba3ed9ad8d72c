"""Softmax over the rows of [rows, columns] tiles of widened logits, in which an absent lane is -inf.

A row is known by two numbers: its `peak`, the largest logit, and its `total`, the sum of exp(logit - peak). They
are never folded into one logsumexp, whose rounding would cost the probabilities a digit for each digit of the peak.
"""

import triton
import triton.language as tl

from tkernels.blocks.numerics import flushed_exp


@triton.jit
def exp_below(value, peak):
    """exp(value - peak). Subtracting first is exact near the peak, however large that is."""
    return flushed_exp(value - peak)


@triton.jit
def no_logits(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    """The peak and total of empty rows. The peak is finite, so that a tile of -inf adds 0 rather than NaN."""
    LOWEST: tl.constexpr = -1.7976931348623157e308 if DTYPE == tl.float64 else -3.4028234663852886e38
    return tl.full((ROWS,), LOWEST, DTYPE), tl.zeros((ROWS,), DTYPE)


@triton.jit
def absorb(peak, total, logits, repeats):
    """The peak and total with a tile of logits that each count `repeats` times. A NaN goes only into the total."""
    higher = tl.maximum(peak, tl.max(logits, 1))
    # A bare product would fuse into each thread's own addition, and the threads of a row would round apart.
    terms = tl.fma(exp_below(logits, higher[:, None]), repeats, 0.0)
    return higher, total * exp_below(peak, higher) + tl.sum(terms, 1)


@triton.jit
def surprise(logit, peak, total):
    """-log(softmax) of one logit in each row."""
    return (peak - logit) + tl.log(total)


@triton.jit
def softmax_times(logits, peak, rate):
    """mass * softmax, where `rate` is mass / total: one division for the row, and none for a logit."""
    return exp_below(logits, peak[:, None]) * rate[:, None]
