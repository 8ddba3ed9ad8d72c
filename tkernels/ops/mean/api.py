from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments
from tkernels.host.arguments import acc_dtype
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.ops.mean import operators
from tkernels.ops.mean.operators import MeanOptions


def mean(input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """sum(input) / n, summed in float32 or wider and in the same order on every run.

    Args:
        input: A floating-point tensor of any shape. The mean of no elements is NaN.
        dim: The axis or axes to average over. None, or no axes, means all of them.
        keepdim: Whether those axes stay in the result, with size 1.

    Returns:
        A contiguous tensor of `input`'s type.

    Example:
        >>> tk.mean(torch.tensor([[1.0, 2.0], [3.0, 5.0]]), dim=1)
        tensor([1.5000, 4.0000])
    """
    options = _parse(input, dim, keepdim)
    if not uses_kernels(input):
        return _unrounded_mean(input, options).to(input.dtype)
    return operators.MEAN(input, options)


@torch.no_grad()
def fused_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`mean` and its gradient times `grad_output`.

    Example:
        >>> tk.fused.mean(torch.tensor([1.0, 2.0]), grad_output=3.0)
        (tensor(1.5000), tensor([1.5000, 1.5000]))
    """
    options = _parse(input, dim, keepdim)
    grad_tensor, scale = split_grad_output(grad_output, input, options.result_shape(input.shape))
    if not uses_kernels(input):
        value, grad = value_and_gradient(lambda values: _unrounded_mean(values, options), input, grad_tensor, scale)
        return value.to(input.dtype), grad
    value, grad = operators.mean_fused(input, grad_tensor, scale, options)
    return value, grad


def _parse(input: Tensor, dim: int | Sequence[int] | None, keepdim: bool) -> MeanOptions:
    arguments.require_tensor("input", input, arguments.FLOATS)
    given = () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,)
    # As in torch, a 0-d tensor answers to axes 0 and -1.
    axes = [arguments.axis("dim", axis, max(input.ndim, 1)) for axis in given]
    if len(set(axes)) != len(axes):
        raise ValueError(f"dim must name each axis once; got {dim}")
    dims = tuple([axis for axis in range(input.ndim) if axis in axes or not axes])
    return MeanOptions(dims, arguments.flag("keepdim", keepdim))


def _unrounded_mean(input: Tensor, options: MeanOptions) -> Tensor:
    """The mean before it is rounded to `input`'s type, in which a loss scale of 65536 would not fit."""
    return input.to(acc_dtype(input.dtype)).mean(options.dims, options.keepdim).contiguous()
