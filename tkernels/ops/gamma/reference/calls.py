"""Each call of the reference, in blocks: the method holds dozens of temporaries for each element."""

import itertools

import torch
from torch import Tensor

from tkernels.host import blockwise
from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import Result
from tkernels.ops.gamma.operands import Operands
from tkernels.ops.gamma.reference import autograd


def value(operands: Operands, formula: str, result: Result) -> Tensor:
    dtype = acc_dtype(operands.dtype)
    return blockwise.differentiable(
        lambda *parts: autograd.value(_spread(parts, dtype), formula), _tensors(operands), result
    )


def value_and_gradients(operands: Operands, formula: str, result: Result, factor: Tensor | float) -> list[Tensor]:
    """The gradients are those of the first two arguments, if they are tensors, times `factor`."""
    wanted = [tensor is not None for tensor in operands.tensors[:2]]

    def terms(*parts: Tensor) -> list[Tensor]:
        value, *local_grads = autograd.value_and_grads(
            _spread(parts[:-1], acc_dtype(operands.dtype)), formula, wanted[0]
        )
        own_factor = parts[-1] if isinstance(factor, Tensor) else factor
        return [value, *[autograd.chained(grad, own_factor) for grad in itertools.compress(local_grads, wanted)]]

    grads = [Result(tensor.shape, tensor.dtype) for tensor in operands.tensors[:2] if tensor is not None]
    tensors = [*_tensors(operands), factor if isinstance(factor, Tensor) else None]
    return blockwise.evaluate(terms, tensors, [result, *grads])


def _tensors(operands: Operands) -> list[Tensor]:
    return [
        operands.primary.new_full((), number, dtype=acc_dtype(operands.dtype)) if tensor is None else tensor
        for tensor, number in zip(operands.tensors, operands.numbers, strict=True)
    ]


def _spread(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> list[Tensor]:
    return list(torch.broadcast_tensors(*[tensor.to(dtype) for tensor in tensors]))
