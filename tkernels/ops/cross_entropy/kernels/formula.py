"""One formula for every kind of target.

A target puts a mass m on each class: weight * ((1 - smoothing) * y + smoothing / classes), where y is one-hot or a
probability. With logits z, their logsumexp s, and M the sum of m,

    loss = sum(m * (s - z)) + z_loss * s^2
    dloss/dz = (M * softmax(z) - m) + 2 * z_loss * s * softmax(z)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.blocks.numerics import flushed_exp, log1p, quotient, reciprocal
from tkernels.blocks.softmax import absorb, excess, exp_below, no_logits


class Dials(NamedTuple):
    """The numbers that a schedule may change. A class has mass weight * (on_target * y + spread)."""

    logit_scale: Any
    softcap: Any
    z_loss: Any
    on_target: Any
    spread: Any


class Targets(NamedTuple):
    """Per row. `label` is -1 unless it is one of these classes. A row is `wanted` unless it is absent or ignored."""

    label: Any
    weight: Any
    wanted: Any
    bad: Any


class Summary(NamedTuple):
    """All that the loss needs of some classes of a row. `pull` is sum(m * (peak - z)), whose terms never cancel."""

    peak: Any
    rest: Any
    mass: Any
    pull: Any


class Kept(NamedTuple):
    """The three numbers from which the backward rebuilds a row's gradient."""

    peak: Any
    rest: Any
    mass: Any


class Pullback(NamedTuple):
    """All that the gradient needs of a row. Without a z-loss, `z_rate` is a scalar 0."""

    kept: Kept
    rate: Any
    z_rate: Any


@triton.jit
def soft_capped(z, cap):
    """cap * tanh(z / cap) and its slope. As a base less a correction, both keep their relative accuracy.

    Every fma is spelt out, since a label's logit must round alike in its gather, in its tile and in the backward.
    """
    x = z * quotient(tl.full((), 1, cap.dtype), cap)
    square = x * x
    # Lambert's continued fraction: tanh(x) = x / (1 + x^2 / (3 + x^2 / (5 + ...))).
    DEPTH: tl.constexpr = 9 if z.dtype == tl.float64 else 5
    above, below = tl.fma(x, x, (2.0 * DEPTH - 3) * (2 * DEPTH - 1)), 2.0 * DEPTH - 1
    for level in tl.static_range(DEPTH - 2, 0, -1):
        rest = square * below
        above, below = tl.fma(above, 2.0 * level - 1, rest), above
    small = square < 0.5
    inverse = reciprocal(tl.where(small, above, flushed_exp(2 * tl.abs(x)) + 1))
    base = tl.where(small, z, tl.where(z < 0, -cap, cap))
    correction = tl.where(small, rest, 2.0) * inverse
    # 1 - tanh^2 would be all rounding error near the cap, where the correction is 1 - |tanh| itself.
    tanh = tl.fma(x, -correction, x)
    return tl.fma(base, -correction, base), tl.where(small, 1 - tanh * tanh, correction * (2 - correction))


@triton.jit
def pulled(pull, mass, gap):
    """A class without mass costs nothing, even if its logit is -inf."""
    return tl.where(mass == 0, pull, pull + mass * gap)


@triton.jit
def no_classes(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    lowest, rest = no_logits(ROWS, DTYPE)
    return Summary(lowest, rest, tl.zeros_like(rest), tl.zeros_like(rest))


@triton.jit
def with_shares(summary, peaks, rests, masses, pulls):
    """Add a tile of summaries of further classes. `masses` is a scalar 0 if all mass is on the labels."""
    peak, rest = absorb(summary.peak, summary.rest, peaks, rests)
    mass, pull = summary.mass, summary.pull
    if len(masses.shape) == 2:
        pull = pulled(pull, mass, peak - summary.peak) + tl.sum(pulled(pulls, masses, peak[:, None] - peaks), 1)
        mass += tl.sum(masses, 1)
    return Summary(peak, rest, mass, pull)


@triton.jit
def with_tile(summary, z, masses):
    """A logit is the summary of one class."""
    return with_shares(summary, z, None, masses, 0.0)


@triton.jit
def with_label(summary, logit, mass):
    """The last step, for a summary that has seen the label's logit in its tile."""
    return Summary(summary.peak, summary.rest, summary.mass + mass, pulled(summary.pull, mass, summary.peak - logit))


@triton.jit
def losses_and_kept(summary, targets, z_loss):
    """Each row's cross entropy and z-loss, and what its gradient needs. Ignored rows give 0, and bad ones NaN."""
    counts, otherwise = targets.wanted & ~targets.bad, tl.where(targets.bad, float("nan"), 0.0)
    peak, rest = summary.peak, tl.where(counts, summary.rest, 0.0)
    mass, log_total = tl.where(counts, summary.mass, otherwise), log1p(rest)
    logsumexp = peak + log_total
    entropy = tl.where(counts, mass * log_total + summary.pull, otherwise)
    return entropy, tl.where(counts, z_loss * logsumexp * logsumexp, 0.0), Kept(peak, rest, mass)


@triton.jit
def pullback_of(kept, factor, z_factor, z_loss, Z_LOSS: tl.constexpr):
    """The factors are the chain rule's, for the cross entropy and for the z-loss."""
    total, z_rate = 1 + kept.rest, z_loss
    if Z_LOSS:
        # The factor comes first: an ignored row's is 0, and its peak would overflow.
        z_rate = quotient(2 * z_loss * z_factor * (kept.peak + log1p(kept.rest)), total)
    return Pullback(kept, quotient(factor, total), z_rate)


@triton.jit
def gradient(z, cap_slope, masses, pullback):
    """The label's p - 1 cancels first: before the small z-loss joins it, and before anything is rounded to 16 bits."""
    kept, rate, z_rate = pullback
    powers = exp_below(z, kept.peak[:, None])
    slope = excess(powers, kept.rest[:, None], kept.mass[:, None], masses) * rate[:, None]
    if len(z_rate.shape) == 1:
        slope += powers * z_rate[:, None]
    return slope * cap_slope
