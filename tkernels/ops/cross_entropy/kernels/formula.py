"""One formula for every kind of target.

A target puts a mass m on each class: weight * ((1 - smoothing) * y + smoothing / classes), where y is one-hot or a
probability. With logits z, their logsumexp s, and M the sum of m,

    loss = sum(m * (s - z)) + z_loss * s^2
    dloss/dz = (M * softmax(z) - m) + 2 * z_loss * s * softmax(z)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.blocks.numerics import flushed_exp, quotient, reciprocal
from tkernels.blocks.softmax import absorb, exp_below, no_logits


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
    total: Any
    mass: Any
    pull: Any


class Pullback(NamedTuple):
    """All that the gradient needs of a row. `factor` is the chain rule's. Without a z-loss, `z_rate` is a scalar 0."""

    peak: Any
    rate: Any
    z_rate: Any
    factor: Any
    targets: Targets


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
    lowest, zero = no_logits(ROWS, DTYPE)
    return Summary(lowest, zero, zero, zero)


@triton.jit
def label_alone(logit, mass):
    """The summary to start from. The label's share of the total comes later, with its tile."""
    lowest, total = no_logits(logit.shape[0], logit.dtype)
    peak = tl.maximum(lowest, logit)
    return Summary(peak, total, mass, pulled(0.0, mass, peak - logit))


@triton.jit
def with_shares(summary, shares):
    """`shares` holds a tile of summaries of further classes. Its mass is a scalar 0 if all mass is on the labels."""
    peak, total = absorb(summary.peak, summary.total, shares.peak, shares.total)
    mass, pull = summary.mass, pulled(summary.pull, summary.mass, peak - summary.peak)
    if len(shares.mass.shape) == 2:
        mass += tl.sum(shares.mass, 1)
        pull += tl.sum(pulled(shares.pull, shares.mass, peak[:, None] - shares.peak), 1)
    return Summary(peak, total, mass, pull)


@triton.jit
def with_tile(summary, z, masses):
    """A logit is the summary of one class."""
    return with_shares(summary, Summary(z, 1.0, masses, 0.0))


@triton.jit
def loss_and_rates(summary, targets, z_loss):
    """Each row's loss, and the two factors of exp(z - peak) in its gradient. Ignored rows give 0, and bad ones NaN."""
    log_total = tl.log(summary.total)
    logsumexp = summary.peak + log_total
    drift = z_loss * logsumexp
    loss = summary.mass * log_total + summary.pull + drift * logsumexp
    rate, z_rate = quotient(summary.mass, summary.total), 2 * drift / summary.total
    counts, otherwise = targets.wanted & ~targets.bad, tl.where(targets.bad, float("nan"), 0.0)
    return tl.where(counts, loss, otherwise), tl.where(counts, rate, otherwise), tl.where(counts, z_rate, 0.0)


@triton.jit
def gradient(z, cap_slope, masses, on_label, pullback, dials):
    """The label's p - 1 cancels first: before the small z-loss joins it, and before anything is rounded to 16 bits."""
    peak, rate, z_rate, factor, targets = pullback
    power = exp_below(z, peak[:, None])
    label_mass = (targets.weight * dials.on_target)[:, None]
    slope = tl.where(on_label, power * rate[:, None] - (masses + label_mass), power * rate[:, None] - masses)
    if len(z_rate.shape) == 1:
        slope += power * z_rate[:, None]
    return slope * cap_slope * factor[:, None]
