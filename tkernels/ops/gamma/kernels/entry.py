"""The kernels. Slopes cost little beside their value, so a forward stores them and its backward only scales them."""

import triton
import triton.language as tl

from tkernels.blocks.dense import load_block, store_block
from tkernels.blocks.numerics import wide_scalar
from tkernels.blocks.reduction import chained, grad_scale, store_partial
from tkernels.blocks.strided import positions
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.tilings import STREAMING
from tkernels.ops.gamma.kernels.likelihood import check_sample, loss_terms, weigh
from tkernels.ops.gamma.kernels.tails import tail_terms
from tkernels.ops.gamma.kernels.tiling import ARITHMETIC


@triton.jit
def tensor_or_number(operand, number, position, count, sizes):
    """An argument's values, in the type of `number`, which stands in if there is no operand."""
    if operand is not None:
        values = load_block(operand, position, count, sizes, number.dtype)
    else:
        values = tl.broadcast_to(number, position.shape)
    return values


@triton.jit
def store_gradient(grads, slope, factor, position, count):
    if grads is not None:
        store_block(grads, slope * factor, position, count)


@triton.jit
def incomplete_gamma(
    shapes,
    points,
    upstream,
    values,
    first_grads,
    second_grads,
    count,
    sizes,
    a_number: tl.float64,
    x_number: tl.float64,
    side: tl.float64,
    scale: tl.float64,
    LOG: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Store the values, and the slopes that have somewhere to go, times `upstream` or else `scale`."""
    position = positions(tl.program_id(0), count, BLOCK)
    a = tensor_or_number(shapes, wide_scalar(a_number, values), position, count, sizes)
    x = tensor_or_number(points, wide_scalar(x_number, values), position, count, sizes)
    value, by_a, by_x = tail_terms(a, x, wide_scalar(side, values), LOG, first_grads is not None)
    store_block(values, value, position, count)
    factor = tensor_or_number(upstream, wide_scalar(scale, values), position, count, sizes)
    store_gradient(first_grads, by_a, factor, position, count)
    store_gradient(second_grads, by_x, factor, position, count)


@triton.jit
def gamma_nll(
    concentrations,
    rates,
    times,
    events,
    weights,
    upstream,
    losses,
    first_grads,
    second_grads,
    count,
    sizes,
    concentration_number: tl.float64,
    rate_number: tl.float64,
    time_number: tl.float64,
    scale: tl.float64,
    divisor: tl.float64,
    divisor_pointer,
    REDUCE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """As `incomplete_gamma`. If REDUCE, `losses` takes one partial sum per program."""
    position = positions(tl.program_id(0), count, BLOCK)
    a = tensor_or_number(concentrations, wide_scalar(concentration_number, losses), position, count, sizes)
    rate = tensor_or_number(rates, wide_scalar(rate_number, losses), position, count, sizes)
    time = tensor_or_number(times, wide_scalar(time_number, losses), position, count, sizes)
    event = tensor_or_number(events, wide_scalar(1, losses), position, count, sizes)
    weight = tensor_or_number(weights, wide_scalar(1, losses), position, count, sizes)
    check_sample(a, rate, time, event, (position < count) & (weight != 0))
    loss, by_a, by_rate = loss_terms(a, rate, time, event, events is not None, first_grads is not None)
    if weights is not None:
        loss, by_a, by_rate = weigh(loss, weight), weigh(by_a, weight), weigh(by_rate, weight)
    if REDUCE:
        store_partial(losses, tl.sum(tl.where(position < count, loss, 0.0)), divisor, divisor_pointer)
    else:
        store_block(losses, loss, position, count)
    factor = tensor_or_number(upstream, wide_scalar(scale, losses), position, count, sizes)
    factor = chained(grad_scale(wide_scalar(1, losses), divisor, divisor_pointer), factor)
    if weights is not None:
        factor = tl.where(weight == 0, 0.0, factor)
    store_gradient(first_grads, by_a, factor, position, count)
    store_gradient(second_grads, by_rate, factor, position, count)


@triton.jit
def gamma_from_slopes(
    first_slopes, second_slopes, upstream, first_grads, second_grads, count, sizes, BLOCK: tl.constexpr
):
    """`first_slopes` and its gradients are always given."""
    position = positions(tl.program_id(0), count, BLOCK)
    dtype: tl.constexpr = first_slopes[0].dtype.element_ty
    factor = load_block(upstream, position, count, sizes, dtype)
    store_block(first_grads, chained(load_block(first_slopes, position, count, sizes, dtype), factor), position, count)
    if second_slopes is not None:
        slope = load_block(second_slopes, position, count, sizes, dtype)
        store_block(second_grads, chained(slope, factor), position, count)


TAIL = Kernel(incomplete_gamma, ARITHMETIC)
LIKELIHOOD = Kernel(gamma_nll, ARITHMETIC)
FROM_SLOPES = Kernel(gamma_from_slopes, STREAMING)
