"""Reduce a loss to a scalar, in a fixed order: one partial sum per program, then one program for those.

A divisor is a number, or a pointer that replaces it when only the device knows the value.
"""

from torch import Tensor

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import divide, given
from tkernels.blocks.strided import count_tiles, load, positions
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.layout import Number, scalar
from tkernels.launcher.plan import Plan, Problem
from tkernels.launcher.tilings import block_space, config


@triton.jit
def averaged(total, divisor, divisor_pointer):
    """total / divisor, where a mean over nothing is 0. Dividing by infinity still lets a NaN through."""
    count = given(divisor, divisor_pointer, total.dtype)
    return divide(total, tl.where(count == 0, float("inf"), count))


@triton.jit
def grad_scale(scale, divisor, divisor_pointer):
    """scale / divisor, for a gradient. Where nothing is counted it is 0, even for an infinite `scale`."""
    count = given(divisor, divisor_pointer, scale.dtype)
    return tl.where(count == 0, 0.0, divide(scale, count))


@triton.jit
def chained(grad, grad_output):
    """grad * grad_output, where 0 stays 0: a caller that divides by no tokens sends infinity or NaN."""
    return tl.where(grad == 0, 0.0, grad * grad_output)


@triton.jit
def times_grad_output(scale, grad_output, position, sizes, mask):
    """A `grad_scale` at each position, `chained` with a `grad_output` that may be absent."""
    if grad_output is not None:
        return chained(scale, load(grad_output, position, sizes, mask).to(scale.dtype))
    else:
        return scale


@triton.jit
def store_partial(partials, total, divisor, divisor_pointer):
    """A program that is alone holds the whole sum, so it stores the loss and saves the second launch."""
    if tl.num_programs(0) == 1:
        total = averaged(total, divisor, divisor_pointer)
    tl.store(partials + tl.program_id(0), total)


@triton.jit
def sum_all(values, count, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), values.dtype.element_ty)
    for tile in range(count_tiles(count, BLOCK)):
        position = positions(tile, count, BLOCK)
        total += tl.load(values + position, position < count, other=0.0)
    return tl.sum(total)


@triton.jit
def finish_loss(
    partials, partial_counts, loss, counted, count, divisor: tl.float64, divisor_pointer, BLOCK: tl.constexpr
):
    total = sum_all(partials, count, BLOCK)
    if counted is not None:
        whole_count = sum_all(partial_counts, count, BLOCK)
        tl.store(counted, whole_count)
        tl.store(loss, averaged(total, whole_count, None))
    else:
        tl.store(loss, averaged(total, divisor, divisor_pointer))


FINISH = Kernel(
    finish_loss,
    Tiling(
        block_space(1024, 4096),
        heuristic=lambda problem, gpu: config(8, BLOCK=1024 if problem.shape[0] <= 1024 else 4096),
        grid=lambda problem, config, gpu: (1,),
    ),
)


def partials_for(result: Tensor | None, plan: Plan) -> Tensor | None:
    """Where the programs of `plan` leave their shares of the scalar `result`."""
    return result if result is None or plan.grid == (1,) else result.new_empty(plan.grid)


def finish(
    partials: Tensor | None,
    loss: Tensor | None,
    divisor: Number | None,
    partial_counts: Tensor | None = None,
    counted: Tensor | None = None,
) -> None:
    """Turn partial sums into `loss`. With `counted`, the divisor is the sum of `partial_counts`, kept there."""
    if partials is None or loss is None or partials is loss:
        return
    count = partials.numel()
    if count == 0:
        loss.zero_()
        if counted is not None:
            counted.zero_()
        return
    number, pointer = scalar(divisor)
    launch_kernel(
        FINISH,
        plan_on(FINISH, Problem((count,), loss.dtype), loss.device),
        loss.device,
        partials=partials,
        partial_counts=partial_counts,
        loss=loss,
        counted=counted,
        count=count,
        divisor=number,
        divisor_pointer=pointer,
    )
