"""Warn of a column against a row: a layer's [N, 1] output broadcasts against N times, and fits a wrong model."""

import operator
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor


def warn_of_column_against_row(tensors: dict[str, Tensor], shape: Sequence[int]) -> None:
    """Only if one shape is another plus axes of size 1 at its end, and their pairs outnumber every argument."""
    for column_name, column in tensors.items():
        for row_name, row in tensors.items():
            extra = column.ndim - row.ndim
            if extra <= 0 or row.ndim == 0 or not _same(column.shape, (*row.shape, *[1] * extra)):
                continue
            single = _same(row.shape, [1] * row.ndim)
            if not single and not any(_same(tensor.shape, shape) for tensor in tensors.values()):
                _warn(column_name, _shown(column.shape), row_name, _shown(row.shape), _shown(shape))
                return


def _same(first: Sequence[int], second: Sequence[int]) -> bool:
    if len(first) != len(second):
        return False
    if not torch.compiler.is_compiling():
        return tuple(first) == tuple(second)
    # A size may depend on the data, and then a trace cannot compare it.
    equal = torch.fx.experimental.symbolic_shapes.guard_or_false
    return all(equal(one == other) for one, other in zip(first, second, strict=True))


def _shown(shape: Sequence[int]) -> str:
    """Naming a size that torch.compile keeps symbolic would fix it."""
    compiling = torch.compiler.is_compiling()
    sizes = [
        "N" if compiling and not torch.fx.experimental.symbolic_shapes.has_static_value(size) else operator.index(size)
        for size in shape
    ]
    return "[" + ", ".join([str(size) for size in sizes]) + "]"


def _warn(column_name: str, column: str, row_name: str, row: str, shape: str) -> None:
    warnings.warn(
        f"{column_name} has shape {column} and {row_name} has shape {row}, so they broadcast to {shape}: each "
        f"{column_name} meets every {row_name}, which is likely a mistake. Squeeze {column_name}'s last axis or, to "
        f"keep the pairs, give {row_name} a first axis of size 1",
        stacklevel=6,
    )


# Dynamo cannot trace a warning, so it is given while the call is compiled. This is what the decorator
# torch.compiler.assume_constant_result does, which would take seconds to import Dynamo for everyone.
vars(_warn)["_dynamo_marked_constant"] = True
