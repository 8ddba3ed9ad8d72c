"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.detection.modules import RetinaNetLoss, SSDLoss
from tkernels.ops.gamma.api import gamma_nll_loss
from tkernels.ops.hinge.api import hinge_loss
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

    def __init__(self, weight: Tensor | None, reduction: str) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class CrossEntropyLoss(_WeightedLoss):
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
        super().__init__(weight, reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.dim = dim
        self.inplace = inplace

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, self.weight, normalizer=normalizer, **self._options())


class LinearCrossEntropyLoss(_WeightedLoss):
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
        super().__init__(weight, reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.memory_budget = memory_budget
        self.skip_ignored = skip_ignored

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
    """`tkernels.gamma_nll_loss` as a module."""

    def forward(
        self,
        concentration: Tensor | float,
        rate: Tensor | float,
        time: Tensor | float,
        event: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return gamma_nll_loss(concentration, rate, time, event, reduction=self.reduction, normalizer=normalizer)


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
        super().__init__(weight, reduction)
        self.margin = margin
        self.squared = squared

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return hinge_loss(input, target, weight=self.weight, normalizer=normalizer, **self._options())


class NLLLoss(_WeightedLoss):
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
        super().__init__(weight, reduction)
        self.ignore_index = ignore_index
        self.log_input = log_input
        self.dim = dim

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return nll_loss(input, target, self.weight, normalizer=normalizer, **self._options())
