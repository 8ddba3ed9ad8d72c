"""How a loss's options reach its `loss_fn`: its numbers at run time, and all the rest as constants."""

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host.arguments import as_number
from tkernels.launcher.layout import Number

# A float inside a tuple would arrive as float32, so each kernel has this many float64 parameters.
SLOTS = ("scalar0", "scalar1", "scalar2", "scalar3", "scalar4")


class Fields:
    """Sorts the fields of a NamedTuple of options. One of type Number, or Number | None, is a number."""

    def __init__(self, options: Any, max_numbers: int) -> None:
        self._is_number = [kind in (Number, Number | None) for kind in typing.get_type_hints(options).values()]
        if sum(self._is_number) > max_numbers:
            raise TypeError(f"{options.__name__} may have {max_numbers} numbers; got {sum(self._is_number)}")

    def traceable(self, options: Any, input: Tensor) -> Any:
        """The options, with a tensor for each number that torch.compile has seen change."""
        if not torch.compiler.is_compiling():
            return options
        pairs = zip(options, self._is_number, strict=True)
        return type(options)(*[as_number(value, input) if is_number else value for value, is_number in pairs])

    def numbers(self, options: Any) -> list[Number | None]:
        return [value for value, is_number in zip(options, self._is_number, strict=True) if is_number]

    def flags(self, options: Any) -> Any:
        """The FLAGS of a loss: the options, with whether it is given in the place of each number."""
        pairs = zip(options, self._is_number, strict=True)
        return options._make([value is not None if is_number else value for value, is_number in pairs])


def number_arguments(numbers: Sequence[Number | None]) -> tuple[dict[str, float], tuple[tuple[Any, ...], ...]]:
    """The slots, and what only the device knows, as `blocks.numerics.read_numbers` takes them."""
    slots = dict.fromkeys(SLOTS, 0.0)
    on_device: list[tuple[Any, ...]] = []
    for slot, number in zip(SLOTS, numbers, strict=False):
        if isinstance(number, Tensor):
            on_device.append((number, 1) if number.ndim else (number,))
        else:
            slots[slot] = float(number or 0.0)
            on_device.append(())
    return slots, tuple(on_device)
