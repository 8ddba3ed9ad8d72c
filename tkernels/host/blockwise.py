"""Let a reference work on a few rows at a time, so that its temporaries stay small beside its input."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import is_transformed

# Elements in a block. A CPU's stay in its cache; other devices want fewer launches.
CPU_BLOCK, DEVICE_BLOCK = 2**17, 2**24
# A formula may hold a hundred temporaries. So a CPU cuts work into this many blocks, unless that would make them so
# small that the calls cost more than the arithmetic.
CPU_BLOCK_COUNT = 256
MIN_CPU_BLOCK = 2**14

Block = tuple[slice, ...]
Tensors = Sequence[Tensor | None]


class Result(NamedTuple):
    """What a formula's terms are summed to, as by `sum_to_size`, and then rounded to."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def places(rows: Tensor) -> list[Block]:
    """Blocks of whole rows, each as an index into every axis but the last."""
    size = CPU_BLOCK if rows.is_cpu else DEVICE_BLOCK
    if 0 in rows.shape[:-1]:
        return []
    return [()] if rows.numel() <= size else [block[:-1] for block in _cut(rows.shape, size, by_rows=True)]


def evaluate(
    formula: Callable[..., Sequence[Tensor]], tensors: Tensors, results: Sequence[Result], *, by_rows: bool = False
) -> list[Tensor]:
    """The results of `formula(*tensors)`, for tensors that broadcast together and that need no gradient.

    The formula works element by element or, if `by_rows`, row by row: the last axis is then never cut.
    """
    blocks = _blocks(tensors, by_rows)
    if not blocks:
        return _summed(formula(*tensors), results)
    given = [tensor for tensor in tensors if tensor is not None]
    totals = list[Tensor]()
    shape = _common_shape(given)
    shared = [_is_shared(result.shape, shape[: len(shape) - by_rows], len(shape)) for result in results]
    for block in blocks:
        all_terms = formula(*[None if tensor is None else _part(tensor, block) for tensor in tensors])
        totals = totals or [_room(*each, given) for each in zip(results, shared, all_terms, strict=True)]
        for total, adds, terms in zip(totals, shared, all_terms, strict=True):
            part = _part(total, block)
            (part.add_ if adds else part.copy_)(terms.sum_to_size(part.shape))
    return [total.to(result.dtype) for total, result in zip(totals, results, strict=True)]


def differentiable(
    formula: Callable[..., Tensor], tensors: Tensors, result: Result, *, by_rows: bool = False
) -> Tensor:
    """As `evaluate`, for one result with a gradient. The backward computes each block again, so none is kept.

    The formula must not take its type of arithmetic from its arguments. A second derivative, forward mode and
    torch.func need the whole graph, and get it.
    """
    if not _blocks(tensors, by_rows) or is_transformed(*tensors):
        return _summed([formula(*tensors)], [result])[0]
    value: Tensor = _Recomputed.apply(formula, result, by_rows, *tensors)
    return value


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable[..., Tensor], result: Result, by_rows: bool, *tensors: Any) -> Tensor:
        ctx.formula = formula
        ctx.by_rows = by_rows
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*[x.clone() if x is not None and x.is_inference() else x for x in tensors])
        return evaluate(lambda *parts: [formula(*parts)], tensors, [result], by_rows=by_rows)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or is_transformed(grad_output):
            # A view tells apart two uses of one tensor.
            grads = _vjp(ctx.formula, wanted, lambda tensor: tensor.view_as(tensor), *tensors, grad_output)
        else:
            results = [Result(tensor.shape, tensor.dtype) for tensor in itertools.compress(tensors, wanted)]
            formula = functools.partial(_vjp, ctx.formula, wanted, _upcast_leaf)
            grads = evaluate(formula, [*tensors, grad_output], results, by_rows=ctx.by_rows)
        found = iter(grads)
        return None, None, None, *[next(found) if needed else None for needed in wanted]


def _vjp(
    formula: Callable[..., Tensor],
    wanted: Sequence[bool],
    track: Callable[[Tensor], Tensor],
    *tensors_and_grad_output: Any,
) -> Sequence[Tensor]:
    *tensors, grad_output = tensors_and_grad_output
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [track(tensor) if needed else tensor for tensor, needed in zip(tensors, wanted, strict=True)]
        terms = formula(*inputs)
    seed = grad_output.to(terms.dtype).expand_as(terms)
    return torch.autograd.grad(terms, list(itertools.compress(inputs, wanted)), seed, create_graph=create_graph)


def _upcast_leaf(tensor: Tensor) -> Tensor:
    """Its gradient may be one of many terms of a sum, so must not be rounded yet."""
    return tensor.detach().to(acc_dtype(tensor.dtype)).requires_grad_()


def _blocks(tensors: Tensors, by_rows: bool) -> list[Block]:
    """A slice of each axis for each block. There are none if the work is small, or if a compiler is to fuse it."""
    if torch.compiler.is_compiling():
        return []
    given = [tensor for tensor in tensors if tensor is not None]
    shape = _common_shape(given)
    on_cpu = given[0].is_cpu
    count = math.prod(shape)
    size = CPU_BLOCK if on_cpu else DEVICE_BLOCK
    if count <= size:
        return []
    if on_cpu:
        size = min(max(count // CPU_BLOCK_COUNT, MIN_CPU_BLOCK), size)
    return _cut(shape, size, by_rows)


def _cut(shape: Sequence[int], size: int, by_rows: bool) -> list[Block]:
    """Into blocks of about `size` elements. An image that fills one by itself is cut in its turn."""
    cuts = []
    for axis, length in enumerate(shape):
        step = length if by_rows and axis == len(shape) - 1 else max(size // math.prod(shape[axis + 1 :]), 1)
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
    return list(itertools.product(*cuts))


def _common_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """torch.broadcast_shapes takes longer than a small loss."""
    axes = itertools.zip_longest(*[reversed(tensor.shape) for tensor in tensors], fillvalue=1)
    return tuple(max(lengths) if all(lengths) else 0 for lengths in axes)[::-1]


def _part(tensor: Tensor, block: Block) -> Tensor:
    cuts = zip(block[len(block) - tensor.ndim :], tensor.shape, strict=True)
    return tensor[tuple(slice(None) if length == 1 else cut for cut, length in cuts)]


def _is_shared(shape: Sequence[int], cut_axes: Sequence[int], rank: int) -> bool:
    """Whether several blocks may have terms for one element of a result."""
    return ((1,) * (rank - len(shape)) + tuple(shape))[: len(cut_axes)] != tuple(cut_axes)


def _room(result: Result, shared: bool, terms: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Made from `terms`, so that it is batched if they are, and in the memory order of a tensor of its shape."""
    if not shared:
        like = next((tensor for tensor in tensors if tensor.shape == result.shape), None)
        order = list(range(len(result.shape)))
        if like is not None and all(like.stride()):
            order.sort(key=like.stride, reverse=True)
        strides = [math.prod(result.shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in sorted(order)]
        return terms.new_empty_strided(result.shape, strides, dtype=result.dtype)
    # A small result has many terms, added one after another. Not every other device has float64.
    long_sum = terms.is_cpu and terms.is_floating_point() and math.prod(result.shape) <= CPU_BLOCK
    return terms.new_zeros(result.shape, dtype=torch.float64 if long_sum else terms.dtype)


def _summed(all_terms: Sequence[Tensor], results: Sequence[Result]) -> list[Tensor]:
    return [terms.sum_to_size(shape).to(dtype) for terms, (shape, dtype) in zip(all_terms, results, strict=True)]
