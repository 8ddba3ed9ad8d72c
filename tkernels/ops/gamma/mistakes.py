"""Refuse a column against a row: a layer's [N, 1] output broadcasts against N times, and fits a wrong model."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor


def refuse_column_against_row(tensors: dict[str, Tensor], shape: Sequence[int]) -> None:
    """Only if one shape is another plus axes of size 1 at its end, and their pairs outnumber every argument."""
    for column_name, column in tensors.items():
        for row_name, row in tensors.items():
            extra = column.ndim - row.ndim
            if extra <= 0 or row.ndim == 0 or not _same(column.shape, (*row.shape, *[1] * extra)):
                continue
            single = _same(row.shape, [1] * row.ndim)
            if not single and not any(_same(tensor.shape, shape) for tensor in tensors.values()):
                raise ValueError(
                    f"{column_name} has shape {_shown(column.shape)} and {row_name} has shape {_shown(row.shape)}, so "
                    f"they would broadcast to {_shown(shape)}, and each {column_name} meet every {row_name}. Squeeze "
                    f"{column_name}'s last axis or, to keep the pairs, give {row_name} a first axis of size 1"
                )


def _same(first: Sequence[int], second: Sequence[int]) -> bool:
    if len(first) != len(second):
        return False
    if not torch.compiler.is_compiling():
        return tuple(first) == tuple(second)
    # A size may depend on the data, and then a trace cannot compare it.
    equal = torch.fx.experimental.symbolic_shapes.guard_or_false
    return all(equal(one == other) for one, other in zip(first, second, strict=True))


def _shown(shape: Sequence[int]) -> str:
    """torch.compile formats only plain integers."""
    return "[" + ", ".join([str(operator.index(size)) for size in shape]) + "]"
