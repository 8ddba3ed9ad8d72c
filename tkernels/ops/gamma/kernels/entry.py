"""The kernels. Gradients cost little beside their value, so a forward stores them and its backward only scales them."""

import torch

from tkernels._triton import tl, triton
from tkernels.blocks.dense import load_block, store_block
from tkernels.blocks.numerics import acc_scalar
from tkernels.blocks.reduction import chained, grad_scale, store_partial
from tkernels.blocks.strided import positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import Gpu, Problem
from tkernels.launcher.tilings import STREAMING, WARP, block_grid, config
from tkernels.ops.gamma.kernels.likelihood import check_sample, loss_terms, weigh
from tkernels.ops.gamma.kernels.tails import tail_terms


# Reasoned from the hardware, and not tuned on it.
def _arithmetic_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """Four elements a thread overlap their chains of dependent steps. A gradient in a, or float64, leaves fewer.

    ptxas spills a few registers if that fits one more block on a multiprocessor, so these choices keep each
    variant clear of such a threshold.
    """
    has_grad_in_a = problem.variant.register_pressure == "high"
    if problem.dtype == torch.float64:
        return config(8, BLOCK=512 if has_grad_in_a and problem.variant.mode in ("value", "log") else 256)
    # 64-bit positions take the registers of the other two elements.
    if problem.shape[0] >= 2**31:
        return config(8, BLOCK=512)
    return config(4, BLOCK=256) if has_grad_in_a else config(8, BLOCK=1024)


# A small block skips more branches, and a single warp votes without a barrier. A large one has fewer partial sums.
ARITHMETIC = Tiling(
    [config(warps, BLOCK=warps * WARP * each) for warps, each in ((1, 4), (4, 2), (4, 4), (8, 1), (8, 2), (8, 4))],
    _arithmetic_block,
    block_grid,
)


@triton.jit
def tensor_or_number(operand, number, position, count, sizes):
    """An argument's values, in the type of `number`, which stands in if there is no operand."""
    if operand is not None:
        values = load_block(operand, position, count, sizes, number.dtype)
    else:
        values = tl.broadcast_to(number, position.shape)
    return values


@triton.jit
def store_gradient(grads, grad, factor, position, count):
    if grads is not None:
        store_block(grads, grad * factor, position, count)


@triton.jit
def incomplete_gamma(
    shapes,
    points,
    grad_output,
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
    """Store the values, and the gradients that have somewhere to go, times `grad_output` or else `scale`."""
    position = positions(tl.program_id(0), count, BLOCK)
    a = tensor_or_number(shapes, acc_scalar(a_number, values), position, count, sizes)
    x = tensor_or_number(points, acc_scalar(x_number, values), position, count, sizes)
    value, by_a, by_x = tail_terms(a, x, acc_scalar(side, values), LOG, first_grads is not None)
    store_block(values, value, position, count)
    factor = tensor_or_number(grad_output, acc_scalar(scale, values), position, count, sizes)
    store_gradient(first_grads, by_a, factor, position, count)
    store_gradient(second_grads, by_x, factor, position, count)


@triton.jit
def gamma_nll(
    concentrations,
    rates,
    times,
    events,
    weights,
    grad_output,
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
    a = tensor_or_number(concentrations, acc_scalar(concentration_number, losses), position, count, sizes)
    rate = tensor_or_number(rates, acc_scalar(rate_number, losses), position, count, sizes)
    time = tensor_or_number(times, acc_scalar(time_number, losses), position, count, sizes)
    event = tensor_or_number(events, acc_scalar(1, losses), position, count, sizes)
    weight = tensor_or_number(weights, acc_scalar(1, losses), position, count, sizes)
    check_sample(a, rate, time, event, (position < count) & (weight != 0))
    loss, by_a, by_rate = loss_terms(a, rate, time, event, events is not None, first_grads is not None)
    if weights is not None:
        loss, by_a, by_rate = weigh(loss, weight), weigh(by_a, weight), weigh(by_rate, weight)
    if REDUCE:
        store_partial(losses, tl.sum(tl.where(position < count, loss, 0.0)), divisor, divisor_pointer)
    else:
        store_block(losses, loss, position, count)
    factor = tensor_or_number(grad_output, acc_scalar(scale, losses), position, count, sizes)
    factor = chained(grad_scale(acc_scalar(1, losses), divisor, divisor_pointer), factor)
    if weights is not None:
        factor = tl.where(weight == 0, 0.0, factor)
    store_gradient(first_grads, by_a, factor, position, count)
    store_gradient(second_grads, by_rate, factor, position, count)


@triton.jit
def gamma_from_local_grads(
    first_local_grads, second_local_grads, grad_output, first_grads, second_grads, count, sizes, BLOCK: tl.constexpr
):
    """`first_local_grads` and its gradients are always given."""
    position = positions(tl.program_id(0), count, BLOCK)
    dtype: tl.constexpr = first_local_grads[0].dtype.element_ty
    factor = load_block(grad_output, position, count, sizes, dtype)
    store_block(
        first_grads, chained(load_block(first_local_grads, position, count, sizes, dtype), factor), position, count
    )
    if second_local_grads is not None:
        grad = load_block(second_local_grads, position, count, sizes, dtype)
        store_block(second_grads, chained(grad, factor), position, count)


TAIL = Kernel(incomplete_gamma, ARITHMETIC)
LIKELIHOOD = Kernel(gamma_nll, ARITHMETIC)
FROM_LOCAL_GRADS = Kernel(gamma_from_local_grads, STREAMING)
