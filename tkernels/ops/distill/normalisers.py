"""The first pass over a row: the student's and the teacher's softmax, and the student's at temperature 1.

Only gaps below a maximum are divided by the temperature, so the difference of two logits is never rounded.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import LOG2_E, log1p, quotient
from tkernels.blocks.softmax import absorb, no_logits, scaled, soft_capped, with_powers
from tkernels.templates.rows.kernels.records import LossFn


@triton.jit
def tempered_exp(z, row_max, inverse_temperature):
    if z.dtype == tl.float64:
        power = tl.exp((z - row_max) * inverse_temperature)
    else:
        power = tl.exp2((z - row_max) * (inverse_temperature * LOG2_E))
    return power


@triton.jit
def teacher_logits(tile, FLAGS: tl.constexpr):
    """By the same steps as the student's, so that equal models have equal bits."""
    SCALE: tl.constexpr = FLAGS.teacher_scale
    CAP: tl.constexpr = FLAGS.teacher_cap
    t = tile.other
    if SCALE != 1:
        t = scaled(t, tl.full((), SCALE, t.dtype))
    if CAP != 0:
        t, _ = soft_capped(t, tl.full((), CAP, t.dtype))
    return tl.where(tile.mask, t, float("-inf"))


@triton.jit
def absorb_tempered(row_max, rest, logits, rests, inverse_temperature):
    higher = tl.maximum(row_max, tl.max(logits, 1))
    shrink = tempered_exp(row_max, higher, inverse_temperature)
    return higher, with_powers(rest, shrink, tempered_exp(logits, higher[:, None], inverse_temperature), rests)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    lowest, rest = no_logits(ROWS, DTYPE)
    return lowest, rest, lowest, rest, rest


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    zero = tl.zeros((), tile.z.dtype)
    return tile.z, zero, teacher_logits(tile, FLAGS), zero, zero


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    hard_rest = stats[4]
    if FLAGS.hard_weight:
        _, hard_rest = absorb(stats[0], hard_rest, others[0], others[4])
    student = absorb_tempered(stats[0], stats[1], others[0], others[1], numbers[0])
    teacher = absorb_tempered(stats[2], stats[3], others[2], others[3], numbers[0])
    return student[0], student[1], teacher[0], teacher[1], hard_rest


@triton.jit
def usable(rest, label):
    """0 for an ignored row, and NaN for a row of only -inf."""
    return tl.where(label.wanted, tl.where(rest < -0.5, float("nan"), rest), 0.0)


@triton.jit
def log_of_ratio(rest, other_rest):
    """log((1 + other_rest) / (1 + rest)). A difference of two logarithms would have the rounding of each."""
    size = log1p(quotient(tl.abs(other_rest - rest), 1 + tl.minimum(rest, other_rest)))
    return tl.where(other_rest < rest, -size, size)


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    """Each maximum with its probability, the log of their ratio, and the rest at temperature 1."""
    rest, teacher_rest = usable(stats[1], label), usable(stats[3], label)
    one = tl.full(rest.shape, 1, rest.dtype)
    log_ratio = log_of_ratio(rest, teacher_rest)
    hard_rest = usable(stats[4], label) if FLAGS.hard_weight else tl.zeros_like(rest)
    return stats[0], quotient(one, 1 + rest), stats[2], quotient(one, 1 + teacher_rest), log_ratio, hard_rest


LOSS_FN = LossFn(empty, of_tile, merge, finish, (), stats=5)
