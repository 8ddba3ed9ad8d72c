"""Gradients of two arguments that broadcast: one term for each element of the value, then a sum where needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import flatten
from tkernels.launcher.plan import Problem
from tkernels.ops.gamma.kernels.entry import FROM_LOCAL_GRADS
from tkernels.ops.mean.operators import sum_into

Pair = Sequence[Tensor | None]


class Inputs(NamedTuple):
    """The shape and type of each input that has gradients. If only one has, it is given twice."""

    first_shape: tuple[int, ...]
    first_dtype: torch.dtype
    second_shape: tuple[int, ...]
    second_dtype: torch.dtype


def present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def broadcast_layout(*tensors: Tensor | None) -> Tensor:
    """A tensor of the broadcast shape, whose memory order the outputs take: an argument, if one is that large."""
    given = present(*tensors)
    if all(tensor.shape == given[0].shape for tensor in given):
        return given[0]
    expanded: Tensor = torch.broadcast_tensors(*given)[0]
    return next((tensor for tensor in given if tensor.shape == expanded.shape), expanded)


def empty_local_grads(layout: Tensor, dtype: torch.dtype, *wanted: bool) -> list[Tensor | None]:
    return [torch.empty_like(layout, dtype=acc_dtype(dtype)) if flag else None for flag in wanted]


def empty_gradient(layout: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    whole = tuple(shape) == tuple(layout.shape)
    return torch.empty_like(layout, dtype=dtype) if whole else layout.new_empty(shape, dtype=dtype)


def empty_gradients(layout: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    return [None if input is None else empty_gradient(layout, input.shape, input.dtype) for input in inputs]


@contextmanager
def summing(grads: Pair, layout: Tensor, dtype: torch.dtype) -> Iterator[Pair]:
    """Yield where a kernel is to store each gradient's terms, and then add up those of a broadcast input."""
    terms = [
        grad if grad is None or grad.shape == layout.shape else torch.empty_like(layout, dtype=acc_dtype(dtype))
        for grad in grads
    ]
    yield terms
    for grad, spread in zip(grads, terms, strict=True):
        if grad is None or spread is None or spread is grad:
            continue
        if spread.numel() == 0:
            grad.zero_()
            continue
        shape = (1,) * (spread.ndim - grad.ndim) + grad.shape
        sum_into(grad.view(shape), spread, tuple(axis for axis, size in enumerate(shape) if size == 1))


@Operator
def gamma_backward(
    first_local_grads: Tensor, second_local_grads: Tensor | None, grad_output: Tensor, inputs: Inputs
) -> Outputs:
    first = empty_gradient(first_local_grads, inputs.first_shape, inputs.first_dtype)
    second = (
        None
        if second_local_grads is None
        else empty_gradient(first_local_grads, inputs.second_shape, inputs.second_dtype)
    )
    yield present(first, second)
    iteration_space, (firsts, seconds, factors) = flatten(
        first_local_grads, first_local_grads, second_local_grads, grad_output
    )
    with summing((first, second), first_local_grads, first_local_grads.dtype) as (first_terms, second_terms):
        launch_kernel(
            FROM_LOCAL_GRADS,
            plan_on(FROM_LOCAL_GRADS, Problem((iteration_space.total,), first.dtype), first.device),
            first.device,
            first_local_grads=firsts,
            second_local_grads=seconds,
            grad_output=factors,
            first_grads=first_terms,
            second_grads=second_terms,
            count=iteration_space.total,
            sizes=iteration_space.sizes,
        )


class Saved(NamedTuple):
    """`wanted` says which of the two inputs the local gradients belong to."""

    local_grads: tuple[Tensor, ...]
    wanted: tuple[bool, ...]
    inputs: Inputs | None


def save_local_grads(outputs: list[Tensor], first: Tensor | None, second: Tensor | None, *rest: Any) -> Saved:
    """For an operator whose arguments end in two flags and the options, and whose local gradients follow its value."""
    *_, by_first, by_second, _ = rest
    given = present(first if by_first else None, second if by_second else None)
    inputs = Inputs(tuple(given[0].shape), given[0].dtype, tuple(given[-1].shape), given[-1].dtype) if given else None
    return Saved(tuple(outputs[1:]), (by_first, by_second), inputs)


def from_local_grads(grad_output: Tensor, saved: Saved) -> Pair:
    local_grads, wanted, inputs = saved
    grads = gamma_backward(local_grads[0], local_grads[1] if all(wanted) else None, grad_output, inputs)
    return grads[0] if wanted[0] else None, grads[-1] if wanted[1] else None
