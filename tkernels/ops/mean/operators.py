import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import as_matrix
from tkernels.launcher.plan import Problem, Variant
from tkernels.ops.mean.kernels import ROW_MEANS
from tkernels.ops.mean.options import Options

Ints = tuple[int, ...]


@Operator
def mean(input: Tensor, options: Options) -> Outputs:
    result = input.new_empty(options.result_shape(input.shape))
    yield [result]
    _one_pass(options.dims, values=input, result=result)


@Operator
def mean_backward(upstream: Tensor, shape: Ints, strides: Ints, options: Options) -> Outputs:
    grad = upstream.new_empty_strided(shape, strides)
    yield [grad]
    _one_pass(options.dims, grad=grad, upstream=upstream)


@Operator
def mean_fused(input: Tensor, upstream: Tensor | None, scale: float, options: Options) -> Outputs:
    result, grad = input.new_empty(options.result_shape(input.shape)), torch.empty_like(input)
    yield [result, grad]
    upstream = None if upstream is None else upstream.expand_as(result)
    if grad.stride() == input.stride():
        _one_pass(options.dims, values=input, result=result, grad=grad, upstream=upstream, scale=scale)
    else:
        _one_pass(options.dims, values=input, result=result)
        _one_pass(options.dims, grad=grad, upstream=upstream, scale=scale)


def sum_into(result: Tensor, values: Tensor, dims: Ints) -> None:
    """Sum `values`, which is not empty, over `dims` in a fixed order. `result` is contiguous."""
    _one_pass(dims, values=values, result=result, divisor=1)


def _one_pass(
    dims: Ints,
    *,
    values: Tensor | None = None,
    result: Tensor | None = None,
    grad: Tensor | None = None,
    upstream: Tensor | None = None,
    scale: float = 1.0,
    divisor: int | None = None,
    summed_from: int | None = None,
) -> None:
    """Average `values` into `result`, fill `grad`, or both. Given `summed_from`, `values` are partial sums."""
    lead = values if values is not None else grad
    assert lead is not None
    matrix, (means, factors) = as_matrix(lead, dims, result, upstream)
    count = summed_from or divisor or matrix.columns.total
    if count == 0 and result is not None:
        result.fill_(math.nan)
    job = "sum" if grad is None else "fill" if values is None else "sum and fill"
    variant = Variant(matrix.direction, job, unsplit=bool(summed_from))
    plan = plan_on(ROW_MEANS, Problem(matrix.shape, lead.dtype, variant), lead.device)
    partials = None
    if result is not None and means is not None and plan.grid[1] > 1:
        partials = result.new_empty((plan.grid[1], *result.shape), dtype=wide(lead.dtype))
        means = (partials, *means[1:])
    launch_kernel(
        ROW_MEANS,
        plan,
        lead.device,
        values=values,
        means=means,
        upstream=factors,
        grads=grad,
        scale=scale,
        divisor=float(count),
        **matrix.arguments,
    )
    if partials is not None:
        _one_pass((0,), values=partials, result=result, summed_from=count)


def _save(outputs: list[Tensor], input: Tensor, options: Options) -> Saved:
    # A gradient in its input's memory order is one that autograd need not copy.
    strides = input.stride() if input.is_contiguous() else torch.empty_like(input, device="meta").stride()
    return (), (tuple(input.shape), strides, options)


def _gradients(upstream: Tensor, saved: Sequence[Any], state: tuple[Ints, Ints, Options]) -> list[Tensor]:
    return mean_backward(upstream, *state)


MEAN = Differentiable(mean, _save, _gradients)
