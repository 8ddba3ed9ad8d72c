"""Pass an operator's arguments through torch's dispatcher, which knows neither records nor a Number."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.launcher.layout import Number

_NUMBERS = (Number, Number | None)
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    bool: "bool",
    str: "str",
    str | None: "str?",
    int: "int",
    int | None: "int?",
    # Unlike "float", this takes a number that torch.compile learns only when its graph runs.
    float: "Scalar",
    float | None: "Scalar?",
    tuple[int, ...]: "SymInt[]",
}


class Schema:
    """A NamedTuple goes field by field, and a Number as a float and a tensor, of which at most one is given."""

    def __init__(self, function: Callable[..., Any], kinds: Mapping[str, Any]) -> None:
        hints = typing.get_type_hints(function) | dict(kinds)
        parameters = {name: hints.get(name) for name in inspect.signature(function).parameters}
        self._records: list[Any] = [kind if hasattr(kind, "_fields") else None for kind in parameters.values()]
        leaves: list[tuple[str, Any]] = []
        for (name, kind), record in zip(parameters.items(), self._records, strict=True):
            fields = typing.get_type_hints(record) if record else {"": kind}
            leaves += [(f"{name}_{field}" if field else name, each) for field, each in fields.items()]
        self._is_number = [kind in _NUMBERS for _, kind in leaves]
        for name, kind in leaves:
            if kind not in (*_TYPES, *_NUMBERS):
                raise TypeError(f"{name} of {function.__name__} must be a Number or one of {list(_TYPES)}; got {kind}")
        slots = [f"{_TYPES[kind]} {x}" if kind in _TYPES else f"float? {x}, Tensor? {x}_tensor" for x, kind in leaves]
        self.text = f"({', '.join(slots)}) -> Tensor[]"

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(arguments, self._records, strict=True)
        leaves = [leaf for value, record in pairs for leaf in ([value] if record is None else value)]
        flat: list[Any] = []
        for leaf, is_number in zip(leaves, self._is_number, strict=True):
            flat += [leaf] if not is_number else [None, leaf] if isinstance(leaf, Tensor) else [leaf, None]
        return flat

    def regroup(self, flat: Sequence[Any]) -> list[Any]:
        slots, leaves = iter(tuple(value) if isinstance(value, list) else value for value in flat), []
        for is_number in self._is_number:
            value, tensor = next(slots), next(slots) if is_number else None
            leaves.append(value if tensor is None else tensor)
        rest = iter(leaves)
        return [record(*[next(rest) for _ in record._fields]) if record else next(rest) for record in self._records]
