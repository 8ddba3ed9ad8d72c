"""Pass records where autograd and torch's dispatcher take only flat arguments."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.launcher.layout import Number

_TENSORS = (Tensor, Tensor | None)
_NUMBERS = (Number, Number | None)
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    NoneType: "Tensor?",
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


class Nesting:
    """Opens the records among some arguments, at any depth, and builds them again.

    `kinds` replaces the annotation of each parameter or field of that name. `opens` takes a record's annotations.
    """

    def __init__(
        self, parameters: Mapping[str, Any], kinds: Mapping[str, Any], opens: Callable[[Mapping[str, Any]], bool]
    ) -> None:
        self.leaves: dict[str, Any] = {}
        # Each record with its place, once all those before it are open.
        self._records: list[tuple[int, Any]] = []

        def add(prefix: str, fields: Mapping[str, Any]) -> None:
            for name, annotation in fields.items():
                kind = kinds.get(name, annotation)
                if hasattr(kind, "_fields") and opens(inner := typing.get_type_hints(kind)):
                    self._records.append((len(self.leaves), kind))
                    add(f"{prefix}{name}_", inner)
                else:
                    self.leaves[prefix + name] = kind

        add("", parameters)

    def spread(self, values: Sequence[Any]) -> Sequence[Any]:
        for place, _ in self._records:
            values = [*values[:place], *values[place], *values[place + 1 :]]
        return values

    def gather(self, values: Sequence[Any]) -> Sequence[Any]:
        for place, record in reversed(self._records):
            end = place + len(record._fields)
            values = [*values[:place], record(*values[place:end]), *values[end:]]
        return values


class Schema:
    """A function's arguments in two flat forms.

    Autograd and a replay must see each tensor, so `operands` opens the records that hold any. The dispatcher needs
    them all open, and a Number as a float and a tensor, of which at most one is given.
    """

    def __init__(self, function: Callable[..., Any], kinds: Mapping[str, Any]) -> None:
        hints = typing.get_type_hints(function)
        parameters = {name: hints.get(name) for name in inspect.signature(function).parameters}
        self.operands = Nesting(parameters, kinds, _holds_tensors)
        self._all = Nesting(parameters, kinds, lambda fields: True)
        self._is_number = [kind in _NUMBERS for kind in self._all.leaves.values()]
        slots = []
        for name, kind in self._all.leaves.items():
            if kind not in (*_TYPES, *_NUMBERS):
                raise TypeError(f"{name} of {function.__name__} must be a Number or one of {list(_TYPES)}; got {kind}")
            slots.append(f"{_TYPES[kind]} {name}" if kind in _TYPES else f"float? {name}, Tensor? {name}_tensor")
        self.text = f"({', '.join(slots)}) -> Tensor[]"

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for leaf, is_number in zip(self._all.spread(arguments), self._is_number, strict=True):
            flat += [leaf] if not is_number else [None, leaf] if isinstance(leaf, Tensor) else [leaf, None]
        return flat

    def regroup(self, flat: Sequence[Any]) -> Sequence[Any]:
        slots = iter(tuple(value) if isinstance(value, list) else value for value in flat)
        leaves = []
        for is_number in self._is_number:
            value = next(slots)
            tensor = next(slots) if is_number else None
            leaves.append(value if tensor is None else tensor)
        return self._all.gather(leaves)


class Hollow(NamedTuple):
    """A tuple whose tensors have been taken out, as autograd must save those itself. A hole may be a tuple too."""

    make: Callable[[list[Any]], Any]
    items: list[Any]
    holes: list[tuple[int, "Hollow | None"]]

    @classmethod
    def of(cls, record: tuple[Any, ...], tensors: list[Tensor]) -> "Hollow":
        """Appends the record's tensors to `tensors`."""
        hollow = cls(getattr(record, "_make", tuple), list(record), [])
        for place, item in enumerate(record):
            if isinstance(item, Tensor):
                tensors.append(item)
                hollow.holes.append((place, None))
            elif isinstance(item, tuple) and (inner := cls.of(item, tensors)).holes:
                hollow.holes.append((place, inner))
        for place, _ in hollow.holes:
            hollow.items[place] = None
        return hollow

    def filled(self, tensors: Iterator[Tensor]) -> Any:
        items = list(self.items)
        for place, inner in self.holes:
            items[place] = next(tensors) if inner is None else inner.filled(tensors)
        return self.make(items)


def _holds_tensors(fields: Mapping[str, Any]) -> bool:
    return any(
        kind in _TENSORS or (hasattr(kind, "_fields") and _holds_tensors(typing.get_type_hints(kind)))
        for kind in fields.values()
    )
