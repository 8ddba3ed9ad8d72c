"""The best rival's gap alone. Its class and its gradient are saved, so the backward reads no score.

The stats are that rival's score and class, and a sum of the scores that are NaN, which a GPU's maximum would drop.
"""

from tkernels._triton import tl, triton
from tkernels.ops.multi_margin.sum_loss_fn import hinge, rivals
from tkernels.templates.rows.kernels.records import LossFn, where_label

NO_CLASS = tl.constexpr(2**30)


@triton.jit
def empty(ROWS: tl.constexpr, DTYPE: tl.constexpr):
    return tl.full((ROWS,), float("-inf"), DTYPE), tl.full((ROWS,), NO_CLASS, DTYPE), tl.zeros((ROWS,), DTYPE)


@triton.jit
def of_tile(tile, label, numbers, FLAGS: tl.constexpr):
    return rivals(tile, label), tile.column, tl.where(tile.z == tile.z, 0.0, tile.z)


@triton.jit
def merge(stats, others, numbers, FLAGS: tl.constexpr):
    old_best, rival, nans = stats
    scores, columns, more_nans = others
    best = tl.maximum(old_best, tl.max(scores, 1))
    lowest = tl.min(tl.where(scores == best[:, None], columns, NO_CLASS), 1).to(rival.dtype)
    return best, tl.minimum(tl.where(old_best == best, rival, NO_CLASS), lowest), nans + tl.sum(more_nans, 1)


@triton.jit
def finish(stats, label, numbers, FLAGS: tl.constexpr):
    best, rival, nans = stats
    grad, loss = hinge(best, numbers[0] - label.logit, FLAGS)
    loss += nans
    return (label.weight * loss, tl.zeros_like(loss)), (rival, tl.where(loss == loss, label.weight * grad, loss))


@triton.jit
def gradient(tile, on_label, label_weight, saved, factors, numbers, FLAGS: tl.constexpr):
    rival, grad = saved
    grad = (grad * factors[0])[:, None]
    is_rival = tile.column == tl.where(rival == rival, rival, 0.0).to(tl.int32)[:, None]
    return where_label(on_label, -grad, tl.where(is_rival, grad, tl.where(grad == grad, 0.0, grad)))


LOSS_FN = LossFn(empty, of_tile, merge, finish, gradient, stats=3)
