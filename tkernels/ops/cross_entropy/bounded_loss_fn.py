"""The formula for labels without smoothing or z-loss, when a cap keeps exp(z) and its sum within float32.

No maximum is needed then. The one stat is `others`, the sum of exp(z) over all classes but the label, which keeps the
loss and the gradient of a confident token.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import LOG2_E, flushed_exp, log1p, quotient
from tkernels.templates.rows.kernels.records import LossFn, where_label
from tkernels.templates.rows.kernels.tiles import locate


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return (tl.zeros((ROWS,), DTYPE),)


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    # In the exponent, the mask costs one choice for each vector.
    powers = tl.exp2(tl.fma(tile.z, LOG2_E, tl.where(tile.mask, 0.0, float("-inf"))))
    return (where_label(locate(tile.column, label.column, 4), 0.0, powers),)


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    return (stats[0] + tl.sum(others[0], 1),)


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    others = stats[0]
    own = flushed_exp(label.logit)
    lse = tl.log(others + own)
    neg_log_prob = tl.where(others < own, log1p(quotient(others, own)), lse - label.logit)
    return (label.weight * neg_log_prob, tl.zeros_like(lse)), (lse, quotient(others, others + own), label.weight)


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    lse, others_share, weight = saved
    probabilities = tl.exp2(tl.fma(tile.z, LOG2_E, -lse[:, None] * LOG2_E))
    return where_label(on_label, -others_share[:, None], probabilities) * (weight * factors[0])[:, None]


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=1)
