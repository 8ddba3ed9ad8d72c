"""Checks that need only shapes, types and devices. Each names the argument, what came and what was expected."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tkernels import _torch

T = TypeVar("T", bound=float | Tensor | None)


class Types(NamedTuple):
    description: str
    members: frozenset[torch.dtype]


_SIGNED = {torch.int8, torch.int16, torch.int32, torch.int64}
_UNSIGNED = {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
FLOATS = Types(
    "float16, bfloat16, float32 or float64",
    frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64}),
)
INTEGERS = Types("an integer type", frozenset(_SIGNED | _UNSIGNED))
REALS = Types(f"bool, an integer type, {FLOATS.description}", FLOATS.members | INTEGERS.members | {torch.bool})


def acc_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of arithmetic, and of a loss."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def require_tensor(
    name: str, value: object, types: Types, same_device_as: Tensor | None = None, whose: str = "input"
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if type(value).__name__ == "DTensor":
        raise TypeError(
            f"{name} must be a plain tensor; got a DTensor. Under FSDP2, where each rank has a batch of its own, pass "
            ".full_tensor(grad_placements=[Partial('avg')] * mesh.ndim). Under tensor parallelism, where the ranks "
            "share a batch and split the classes, pass .to_local() to a loss of tkernels.distributed"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got layout {value.layout}")
    if value.dtype not in types.members:
        raise TypeError(f"{name} must be {types.description}; got {value.dtype}")
    if same_device_as is not None and value.device != same_device_as.device:
        raise ValueError(f"{name} must be on {whose}'s device, {same_device_as.device}; got {value.device}")


def on_device_of(input: Tensor, name: str, value: Tensor, whose: str = "input") -> Tensor:
    """For scalars and offsets, which may also come from the CPU."""
    if value.device == input.device:
        return value
    if not value.is_cpu:
        raise ValueError(f"{name} must be on {whose}'s device, {input.device}, or the CPU; got {value.device}")
    # The copy does not wait, so it must not read pinned memory that the caller may change meanwhile.
    return value.clone().to(input.device, non_blocking=True)


def require_constant(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient, but it requires one; pass {name}.detach()")


def require_box_format(name: str, boxes: Tensor, box_format: str = "xyxy") -> None:
    """torchvision's BoundingBoxes declare their format, and any operation on them drops it."""
    declared = None if type(boxes) is Tensor or not isinstance(boxes, Tensor) else getattr(boxes, "format", None)
    wanted = box_format.upper()
    if declared is not None and (given := getattr(declared, "name", declared)) != wanted:
        raise ValueError(
            f"{name} must have the format {wanted}; got {given}."
            f" Convert them with torchvision.transforms.v2.ConvertBoundingBoxFormat('{wanted}')"
        )


def signed(integers: Tensor) -> Tensor:
    """uint64 as int64. A value from 2^63 would wrap to -1 or to ignore_index, so becomes the largest, which is bad."""
    if integers.dtype != torch.uint64:
        return integers
    wrapped = integers.long()
    return wrapped.masked_fill(wrapped < 0, 2**63 - 1)


def same_shape(shape: Sequence[int], other: Sequence[int]) -> bool:
    """torch.compile cannot compare the lengths of x[mask] and y[mask], so its graph checks them when it runs."""
    if not torch.compiler.is_compiling():
        return tuple(shape) == tuple(other)
    return len(shape) == len(other) and holds(*[size == wanted for size, wanted in zip(shape, other, strict=True)])


def holds(*conditions: bool) -> bool:
    """Whether all do. One that torch.compile cannot decide is taken to hold, and its graph checks that when it runs."""
    if not torch.compiler.is_compiling():
        return all(conditions)
    for condition in conditions:
        if not torch.fx.experimental.symbolic_shapes.guard_or_true(condition):
            return False
        _torch.check_in_graph(condition)
    return True


def surely(condition: bool) -> bool:
    """False where torch.compile cannot tell, because a size depends on the data, or a number is a NumPy float32."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    return condition


def require_broadcast(name: str, value: Tensor, shape: Sequence[int], whose: str) -> None:
    fits = value.ndim <= len(shape)
    for size, wanted in zip(reversed(value.shape), reversed(shape), strict=False):
        fits = fits and (surely(size == 1) or same_shape([size], [wanted]))
    if not fits:
        raise ValueError(f"{name} must broadcast to {whose} shape {list(shape)}; got {list(value.shape)}")


def unboxed(value: Any) -> Any:
    """torch.compile sees a NumPy scalar as an array of no axes."""
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def number(name: str, value: object, expected: str = "a number") -> float:
    value = unboxed(value)
    if not isinstance(value, (float, int, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be {expected}; got {type(value).__name__}")
    return torch.sym_float(value)  # type: ignore[return-value]


def finite_number(name: str, value: object, expected: str = "a number") -> float:
    real = value if type(value) is float else number(name, value, expected)
    # torch.compile cannot compare a number that it does not know with infinity.
    if not (holds(real > -1e308, real < 1e308) if torch.compiler.is_compiling() else -math.inf < real < math.inf):
        raise ValueError(f"{name} must be finite; got {real}")
    return real


def as_number(value: T, input: Tensor) -> T | Tensor:
    """`value`, or a tensor of it if torch.compile has seen it change. As a float, each value would need a graph."""
    if not torch.compiler.is_compiling() or value is None or isinstance(value, Tensor):
        return value
    if torch.fx.experimental.symbolic_shapes.has_static_value(value):
        return value
    return input.new_ones((), dtype=torch.float64) * value


def integer(name: str, value: object) -> int:
    value = unboxed(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    whole = int(value)
    if not -(2**63) <= whole < 2**63:
        raise ValueError(f"{name} must fit in 64 bits; got {whole}")
    return whole


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def axis(name: str, value: object, rank: int) -> int:
    # torch.compile may pass a symbol, which torch 2.11 then fails to find in a list. An index is a plain int.
    dim = operator.index(integer(name, value))
    if not -rank <= dim < rank:
        raise IndexError(f"{name} must be from {-rank} to {rank - 1}; got {dim}")
    return dim % rank
