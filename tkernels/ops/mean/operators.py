import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import as_matrix
from tkernels.launcher.plan import Problem, Variant
from tkernels.ops.mean.kernels import ROW_MEANS


class MeanOptions(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool

    def result_shape(self, shape: Sequence[int]) -> list[int]:
        if self.keepdim:
            return [1 if dim in self.dims else size for dim, size in enumerate(shape)]
        return [size for dim, size in enumerate(shape) if dim not in self.dims]


Ints = tuple[int, ...]


@Operator
def mean(input: Tensor, options: MeanOptions) -> Outputs:
    result = input.new_empty(options.result_shape(input.shape))
    yield [result]
    _one_pass(options.dims, values=input, result=result)


@Operator
def mean_backward(grad_output: Tensor, shape: Ints, strides: Ints, options: MeanOptions) -> Outputs:
    grad = grad_output.new_empty_strided(shape, strides)
    yield [grad]
    _one_pass(options.dims, grad=grad, grad_output=grad_output)


@Operator
def mean_fused(input: Tensor, grad_output: Tensor | None, scale: float, options: MeanOptions) -> Outputs:
    result = input.new_empty(options.result_shape(input.shape))
    grad = torch.empty_like(input)
    yield [result, grad]
    grad_output = None if grad_output is None else grad_output.expand_as(result)
    if grad.stride() == input.stride():
        _one_pass(options.dims, values=input, result=result, grad=grad, grad_output=grad_output, scale=scale)
    else:
        _one_pass(options.dims, values=input, result=result)
        _one_pass(options.dims, grad=grad, grad_output=grad_output, scale=scale)


def sum_into(result: Tensor, values: Tensor, dims: Ints) -> None:
    """Sum `values`, which is not empty, over `dims` in a fixed order. `result` is contiguous."""
    _one_pass(dims, values=values, result=result, divisor=1)


def _one_pass(
    dims: Ints,
    *,
    values: Tensor | None = None,
    result: Tensor | None = None,
    grad: Tensor | None = None,
    grad_output: Tensor | None = None,
    scale: float = 1.0,
    divisor: int | None = None,
    summed_from: int | None = None,
) -> None:
    """Average `values` into `result`, fill `grad`, or both. Given `summed_from`, `values` are partial sums."""
    primary = values if values is not None else grad
    assert primary is not None
    matrix, (means, factors) = as_matrix(primary, dims, result, grad_output)
    count = summed_from or divisor or matrix.columns.total
    if count == 0 and result is not None:
        result.fill_(math.nan)
    job = "sum" if grad is None else "fill" if values is None else "sum and fill"
    variant = Variant(matrix.direction, job, unsplit=bool(summed_from))
    plan = plan_on(ROW_MEANS, Problem(matrix.shape, primary.dtype, variant), primary.device)
    partials = None
    if result is not None and means is not None and plan.grid[1] > 1:
        partials = result.new_empty((plan.grid[1], *result.shape), dtype=acc_dtype(primary.dtype))
        means = (partials, *means[1:])
    launch_kernel(
        ROW_MEANS,
        plan,
        primary.device,
        values=values,
        means=means,
        grad_output=factors,
        grads=grad,
        scale=scale,
        divisor=float(count),
        **matrix.arguments,
    )
    if partials is not None:
        _one_pass((0,), values=partials, result=result, summed_from=count)


def _save(outputs: list[Tensor], input: Tensor, options: MeanOptions) -> tuple[Ints, Ints, MeanOptions]:
    # A gradient in its input's memory order is one that autograd need not copy.
    strides = input.stride() if input.is_contiguous() else torch.empty_like(input, device="meta").stride()
    return tuple(input.shape), strides, options


MEAN = Differentiable(mean, _save, lambda grad_output, saved: mean_backward(grad_output, *saved))
