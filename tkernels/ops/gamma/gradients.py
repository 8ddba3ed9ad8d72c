"""Gradients of two arguments that broadcast: one term for each element of the value, then a sum where needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.operator import Operator, Outputs, Saved
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import flatten
from tkernels.launcher.plan import Problem
from tkernels.ops.gamma.kernels.entry import FROM_SLOPES
from tkernels.ops.mean.operators import sum_into

Pair = Sequence[Tensor | None]


class Inputs(NamedTuple):
    """The shape and type of each input that has slopes. If only one has, it is given twice."""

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


def empty_slopes(layout: Tensor, dtype: torch.dtype, *wanted: bool) -> list[Tensor | None]:
    return [torch.empty_like(layout, dtype=wide(dtype)) if flag else None for flag in wanted]


def empty_gradient(layout: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    whole = tuple(shape) == tuple(layout.shape)
    return torch.empty_like(layout, dtype=dtype) if whole else layout.new_empty(shape, dtype=dtype)


def empty_gradients(layout: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    return [None if input is None else empty_gradient(layout, input.shape, input.dtype) for input in inputs]


@contextmanager
def summing(grads: Pair, layout: Tensor, dtype: torch.dtype) -> Iterator[Pair]:
    """Yield where a kernel is to store each gradient's terms, and then add up those of a broadcast input."""
    terms = [
        grad if grad is None or grad.shape == layout.shape else torch.empty_like(layout, dtype=wide(dtype))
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
def gamma_backward(first_slopes: Tensor, second_slopes: Tensor | None, upstream: Tensor, inputs: Inputs) -> Outputs:
    first = empty_gradient(first_slopes, inputs.first_shape, inputs.first_dtype)
    second = None if second_slopes is None else empty_gradient(first_slopes, inputs.second_shape, inputs.second_dtype)
    yield present(first, second)
    walk, (firsts, seconds, factors) = flatten(first_slopes, first_slopes, second_slopes, upstream)
    with summing((first, second), first_slopes, first_slopes.dtype) as (first_terms, second_terms):
        launch_kernel(
            FROM_SLOPES,
            plan_on(FROM_SLOPES, Problem((walk.total,), first.dtype), first.device),
            first.device,
            first_slopes=firsts,
            second_slopes=seconds,
            upstream=factors,
            first_grads=first_terms,
            second_grads=second_terms,
            count=walk.total,
            sizes=walk.sizes,
        )


def save_slopes(outputs: list[Tensor], first: Tensor | None, second: Tensor | None, *rest: Any) -> Saved:
    """For an operator whose arguments end in two flags, for the slopes that follow its value, and the options."""
    wanted = rest[-3:-1]
    inputs = present(first if wanted[0] else None, second if wanted[1] else None)
    if not inputs:
        return (), None
    return outputs[1:], (
        wanted,
        Inputs(tuple(inputs[0].shape), inputs[0].dtype, tuple(inputs[-1].shape), inputs[-1].dtype),
    )


def from_slopes(upstream: Tensor, slopes: Sequence[Tensor], state: tuple[Sequence[bool], Inputs]) -> Pair:
    wanted, inputs = state
    grads = gamma_backward(slopes[0], slopes[1] if all(wanted) else None, upstream, inputs)
    return grads[0] if wanted[0] else None, grads[-1] if wanted[1] else None
