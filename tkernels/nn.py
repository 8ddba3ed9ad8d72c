"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops import arguments
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.cross_entropy.parsing import Settings, parse
from tkernels.ops.detection.modules import RetinaNetLoss, SSDLoss
from tkernels.ops.gamma.api import gamma_nll_loss
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.labels import parse_ignore_index
from tkernels.ops.linear_cross_entropy.api import linear_cross_entropy
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.reduction import parse_reduction

__all__ = [
    "CrossEntropyLoss",
    "GammaNLLLoss",
    "HingeLoss",
    "LinearCrossEntropyLoss",
    "NLLLoss",
    "RetinaNetLoss",
    "SSDLoss",
]


class _Loss(torch.nn.Module):
    _shown: tuple[str, ...] = ("reduction",)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = parse_reduction(reduction)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._shown}


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, reduction: str, types: arguments.Types = arguments.FLOATS) -> None:
        super().__init__(reduction=reduction)
        if weight is not None:
            arguments.require_tensor("weight", weight, types)
        self.register_buffer("weight", weight)


class _ClassLoss(_WeightedLoss):
    def __init__(self, weight: Tensor | None, ignore_index: int | None, reduction: str) -> None:
        super().__init__(weight, reduction)
        if weight is not None and weight.ndim != 1:
            raise ValueError(f"weight must have shape [classes]; got {list(weight.shape)}")
        self.ignore_index = parse_ignore_index(ignore_index)


class _SoftmaxLoss(_ClassLoss):
    def __init__(self, weight: Tensor | None, settings: Settings) -> None:
        super().__init__(weight, settings.ignore_index, settings.reduction)
        parse(settings, torch.empty(0, device="cpu"), dim=1, classes=1)
        self.label_smoothing = settings.label_smoothing
        self.logit_scale = settings.logit_scale
        self.softcap = settings.softcap
        self.z_loss = settings.z_loss


class CrossEntropyLoss(_SoftmaxLoss):
    """`tkernels.cross_entropy` as a module. `weight` is a buffer."""

    _shown = ("ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss", "dim", "inplace")

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        dim: int = 1,
        inplace: bool = False,
    ) -> None:
        super().__init__(weight, Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, None))
        self.dim = arguments.integer("dim", dim)
        self.inplace = arguments.flag("inplace", inplace)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, self.weight, normalizer=normalizer, **self._options())


class LinearCrossEntropyLoss(_SoftmaxLoss):
    """`tkernels.linear_cross_entropy` as a module. `weight` is a buffer, and the head stays the model's."""

    _shown = (
        "ignore_index",
        "reduction",
        "label_smoothing",
        "logit_scale",
        "softcap",
        "z_loss",
        "memory_budget",
        "skip_ignored",
    )

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
    ) -> None:
        super().__init__(weight, Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, None))
        if memory_budget is not None and arguments.finite_number("memory_budget", memory_budget) <= 0:
            raise ValueError(f"memory_budget must be a positive number of bytes, or None; got {memory_budget}")
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        given = {"linear_bias": linear_bias, "weight": self.weight, "normalizer": normalizer, **self._options()}
        return linear_cross_entropy(input, linear_weight, target, **given)


class GammaNLLLoss(_Loss):
    """`tkernels.gamma_nll_loss` as a module. `weight` belongs to the samples, so goes to the call."""

    def forward(
        self,
        concentration: Tensor | float,
        rate: Tensor | float,
        time: Tensor | float,
        event: Tensor | None = None,
        *,
        weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return gamma_nll_loss(
            concentration, rate, time, event, weight=weight, reduction=self.reduction, normalizer=normalizer
        )


class HingeLoss(_WeightedLoss):
    """`tkernels.hinge_loss` as a module. `weight` is a buffer."""

    _shown = ("margin", "squared", "reduction")

    def __init__(
        self,
        *,
        margin: float = 1.0,
        squared: bool = False,
        weight: Tensor | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        self.margin = arguments.finite_number("margin", margin)
        self.squared = arguments.flag("squared", squared)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return hinge_loss(input, target, weight=self.weight, normalizer=normalizer, **self._options())


class NLLLoss(_ClassLoss):
    """`tkernels.nll_loss` as a module. `weight` is a buffer."""

    _shown = ("ignore_index", "reduction", "log_input", "dim")

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        log_input: bool = True,
        dim: int = 1,
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.log_input = arguments.flag("log_input", log_input)
        self.dim = arguments.integer("dim", dim)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return nll_loss(input, target, self.weight, normalizer=normalizer, **self._options())
