"""A KL divergence in one pass, for a linear head's tiles, where a second would cost both heads' matmuls again.

Split the classes into parts. With the shares A and B that a and b give to each,

    KL(a || b) = sum(A * KL(a within the part || b within the part)) + KL(A || B)

and `kl_terms` keeps every term of the last from being negative. So a part is known by its normalisers and its own
divergence, and parts merge. A single class is a part whose divergence is 0. Its results are those of `loss_fn.py`, but
each merge rounds the normalisers, so it has about as many digits as float32 logits give a small divergence.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import quotient
from tkernels.ops.distill import loss_fn, normalisers
from tkernels.ops.distill.loss_fn import gradient, kl_terms
from tkernels.ops.distill.normalisers import log_of_ratio, tempered_exp
from tkernels.templates.rows.kernels.records import LossFn


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return normalisers.empty(ROWS, DTYPE) + (tl.zeros((ROWS,), DTYPE),)


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    return normalisers.of_tile(tile, label, numbers, FLAGS) + (tl.zeros((), tile.z.dtype),)


@triton.jit
def share_of(parts, whole, numbers, FLAGS: tl.constexpr):
    """What [ROWS, any] parts add to the divergence of the `whole`, which is the first five normalisers."""
    z, rest, t, teacher_rest, _, own = parts
    row_max, top, teacher_max, teacher_top, log_ratio = [x[:, None] for x in whole]
    p, q = tempered_exp(z, row_max, numbers[0]) * top, tempered_exp(t, teacher_max, numbers[0]) * teacher_top
    gap = tl.where(z == t, 0.0, z - t) - (row_max - teacher_max)
    if len(rest.shape):
        p, q = tl.fma(p, rest, p), tl.fma(q, teacher_rest, q)
        # A part with only logits of -inf has a rest of -1.
        gap = tl.where(teacher_rest < -0.5, float("inf"), tl.where(rest < -0.5, float("-inf"), gap))
        is_alike = (rest < -0.5) & (teacher_rest < -0.5)
        within = log_of_ratio(tl.maximum(teacher_rest, 0.0), tl.maximum(rest, 0.0))
        gap = tl.where(is_alike, 0.0, gap)
        log_ratio = log_ratio + within
    d = tl.fma(gap, numbers[0], log_ratio)
    if FLAGS.divergence == "kl":
        terms = kl_terms(q, p, d)
        weight = q
    else:
        terms = kl_terms(p, q, -d)
        weight = p
    if len(rest.shape):
        terms += tl.where(own == float("inf"), own, weight * own)
    return tl.sum(terms, 1)


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    merged = normalisers.merge(stats[:5], others[:5], numbers, FLAGS)
    row_max, rest, teacher_max, teacher_rest, _ = merged
    is_empty = (rest < -0.5) | (teacher_rest < -0.5)
    one = tl.full(rest.shape, 1, rest.dtype)
    whole = (
        row_max,
        quotient(one, 1 + rest),
        teacher_max,
        quotient(one, 1 + teacher_rest),
        log_of_ratio(rest, teacher_rest),
    )
    total = share_of([x[:, None] for x in stats], whole, numbers, FLAGS) + share_of(others, whole, numbers, FLAGS)
    return merged + (tl.where(is_empty, 0.0, total),)


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    found = normalisers.finish(stats[:5], label, numbers, FLAGS)
    zero = tl.zeros_like(stats[5])
    # A row of only -inf has NaN among its normalisers.
    return loss_fn.finish((stats[5] + 0 * found[4], zero, zero), label, numbers + found, FLAGS)


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=6)
