"""The bases of the modules in `tkernels.nn`. Pickles hold their attributes, so those keep their names."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.labels import parse_ignore_index
from tkernels.host.reduction import parse_reduction


class Loss(torch.nn.Module):
    """Each argument of a subclass's constructor is an attribute. All but the weights are its function's options."""

    _option_names: tuple[str, ...] = ("reduction",)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A user's subclass has arguments of its own, which are no options.
        if cls.__module__.startswith("tkernels.ops."):
            cls._option_names = tuple(x for x in inspect.signature(cls).parameters if x not in ("weight", "pos_weight"))

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = parse_reduction(reduction)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


class WeightedLoss(Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, reduction: str, types: arguments.Types = arguments.FLOATS) -> None:
        super().__init__(reduction=reduction)
        if weight is not None:
            arguments.require_tensor("weight", weight, types)
        self.register_buffer("weight", weight)


class ClassLoss(WeightedLoss):
    def __init__(self, weight: Tensor | None, ignore_index: int | None, reduction: str) -> None:
        super().__init__(weight, reduction)
        if weight is not None and weight.ndim != 1:
            raise ValueError(f"weight must have shape [classes]; got {list(weight.shape)}")
        self.ignore_index = parse_ignore_index(ignore_index)
