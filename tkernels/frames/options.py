"""How a loss's options reach its formula: its numbers at run time, and all the rest as constants."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host.arguments import as_number
from tkernels.launcher.layout import Number

# A float inside a tuple would arrive as float32, so each kernel has this many float64 parameters.
SLOTS = ("n0", "n1", "n2", "n3", "n4")


class Fields:
    """Sorts the fields of a NamedTuple of options. One of type Number, or Number | None, is a number."""

    def __init__(self, options: Any, most_numbers: int) -> None:
        self._is_number = [kind in (Number, Number | None) for kind in typing.get_type_hints(options).values()]
        if sum(self._is_number) > most_numbers:
            raise TypeError(f"{options.__name__} may have {most_numbers} numbers; got {sum(self._is_number)}")

    def traceable(self, options: Any, input: Tensor) -> Any:
        """The options, with a tensor for each number that torch.compile has seen change."""
        if not torch.compiler.is_compiling():
            return options
        pairs = zip(options, self._is_number, strict=True)
        return type(options)(*[as_number(value, input) if is_number else value for value, is_number in pairs])

    def numbers(self, options: Any) -> list[Number | None]:
        return [value for value, is_number in zip(options, self._is_number, strict=True) if is_number]

    def flags(self, options: Any) -> Any:
        """The FLAGS of a formula: the options, with whether it is given in the place of each number."""
        pairs = zip(options, self._is_number, strict=True)
        return options._make([value is not None if is_number else value for value, is_number in pairs])


def number_arguments(numbers: Sequence[Number | None]) -> tuple[dict[str, float], tuple[tuple[Tensor, ...], ...]]:
    """The slots, and each number's tensor if only the device knows it, as `blocks.numerics.read_numbers` takes them."""
    slots = dict.fromkeys(SLOTS, 0.0)
    slots.update((slot, number) for slot, number in zip(SLOTS, numbers, strict=False) if type(number) is float)
    return slots, tuple([(number,) if isinstance(number, Tensor) else () for number in numbers])
