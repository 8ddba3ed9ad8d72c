"""What the two replacements share: TRL's own function, and the calls that must go back to it."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

IGNORE_INDEX = -100


class Replacement:
    """Takes the place of the attribute `name` of TRL's module `module`."""

    module: ClassVar[str]
    name: ClassVar[str]

    def __init__(self, stock: Any, memory_budget: int | None) -> None:
        self.stock = stock
        self.memory_budget = memory_budget
        self.has_trained = False
        self._reasons_given: set[str] = set()

    def fits_stock(self) -> bool:
        """Whether TRL's function has the parameters that this one was written for."""
        raise NotImplementedError

    def begin(self, config: Any) -> None:
        """A trainer with this configuration starts to train."""
        self.has_trained = False

    def note_call(self) -> None:
        if torch.is_grad_enabled():
            self.has_trained = True

    def warn_once(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            warnings.warn(f"tkernels saves nothing here, and leaves the head to TRL: {reason}", stacklevel=1)


def obstacle_in(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why our ops cannot take this head, if they cannot."""
    if hasattr(weight, "ds_id"):
        return "DeepSpeed's ZeRO-3 frees the head's weight before the backward pass"
    types = {tensor.dtype for tensor in (hidden, weight, bias) if tensor is not None}
    if len(types) > 1 and not torch.is_autocast_enabled(hidden.device.type):
        return f"the hidden states and the head mix {' and '.join(sorted(map(str, types)))} outside autocast"
    return None
