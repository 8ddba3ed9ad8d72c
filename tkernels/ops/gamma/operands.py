"""Arguments that broadcast together, any of which may be a Python number."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments


class TailOptions(NamedTuple):
    """An argument that is a Python number travels here, and None stands in its tensor's place."""

    a_number: float
    x_number: float
    dtype: torch.dtype
    upper: bool
    log: bool


class LossOptions(NamedTuple):
    concentration_number: float
    rate_number: float
    time_number: float
    dtype: torch.dtype
    reduction: str


_TIMES = arguments.Types(
    f"an integer type, {arguments.FLOATS.description}", arguments.INTEGERS.members | arguments.FLOATS.members
)


class Operands(NamedTuple):
    """Each argument is in `tensors`, or else is None there and in `numbers`. `primary` is on their device."""

    tensors: list[Tensor | None]
    numbers: list[float]
    primary: Tensor
    shape: list[int]
    dtype: torch.dtype


def parse_operands(
    given: dict[str, Tensor | float], event: Tensor | None = None, weight: Tensor | None = None
) -> Operands:
    """`event` and `weight`, if there are any, are the last operands. Like integer times, they have no say in the type.

    `event` joins in the broadcast. `weight` may not enlarge it, so a column of weights against a row of times raises.
    """
    numbers = {
        name: arguments.number(name, value, "a tensor or a number")
        for name, value in given.items()
        if not isinstance(value, Tensor)
    }
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        arguments.require_tensor(name, tensor, _TIMES if name == "time" else arguments.FLOATS)
    dtype = _result_type([tensor for tensor in tensors.values() if tensor.is_floating_point()])
    if event is not None:
        arguments.require_tensor("event", event, arguments.REALS)
        tensors["event"] = event.detach() if event.requires_grad else event
    if not tensors:
        first = next(iter(given))
        tensors[first] = torch.tensor(numbers.pop(first), dtype=arguments.acc_dtype(dtype))
    shape = _broadcast_shape(tensors)
    if "time" in given:
        refuse_column_against_row(tensors, shape)
    if weight is not None:
        arguments.require_tensor("weight", weight, arguments.REALS)
        arguments.require_broadcast("weight", weight, shape, "the losses'")
        arguments.require_constant("weight", weight)
        tensors["weight"] = weight
    primary = _gather_on_one_device(tensors)
    for name in list(numbers):
        changing = arguments.as_number(numbers[name], primary)
        if isinstance(changing, Tensor):
            tensors[name] = changing
            numbers[name] = 0.0
    names = [*given, *[name for name in ("event", "weight") if name in tensors]]
    return Operands(
        [tensors.get(name) for name in names], [numbers.get(name, 0.0) for name in names], primary, shape, dtype
    )


def _result_type(tensors: list[Tensor]) -> torch.dtype:
    """As in torch, a 0-d tensor decides only among its like."""
    dtypes = [tensor.dtype for tensor in tensors if tensor.ndim] or [tensor.dtype for tensor in tensors]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def _gather_on_one_device(tensors: dict[str, Tensor]) -> Tensor:
    """As in torch, a 0-d tensor may come from the CPU."""
    whose = [*(name for name, tensor in tensors.items() if tensor.ndim or not tensor.is_cpu), *tensors][0]
    primary = tensors[whose]
    for name, tensor in list(tensors.items()):
        if tensor.device != primary.device:
            if tensor.ndim:
                arguments.require_tensor(name, tensor, arguments.REALS, primary, whose)
            tensors[name] = arguments.on_device_of(primary, name, tensor, whose)
    return primary


def _broadcast_shape(tensors: dict[str, Tensor]) -> list[int]:
    # Torch's own is slow, but it takes sizes that depend on the data, which a trace cannot compare with 1.
    if torch.compiler.is_compiling():
        return list(torch.broadcast_shapes(*[tensor.shape for tensor in tensors.values()]))
    shape: list[int] = []
    for name, tensor in tensors.items():
        joined = [1] * (tensor.ndim - len(shape)) + shape
        for axis in range(-tensor.ndim, 0):
            if joined[axis] == 1:
                joined[axis] = tensor.shape[axis]
            elif tensor.shape[axis] != 1 and tensor.shape[axis] != joined[axis]:
                raise ValueError(
                    f"{name} must broadcast with the arguments before it, of shape {shape}; got {list(tensor.shape)}"
                )
        shape = joined
    return shape


def refuse_column_against_row(tensors: dict[str, Tensor], shape: Sequence[int]) -> None:
    """A layer's [N, 1] output would broadcast against N times, and fit a wrong model.

    That is only so if one shape is another plus axes of size 1 at its end, and their pairs outnumber every argument.
    """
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
