"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

import torch
from torch import Tensor

from tkernels.ops.gamma.api import gamma_nll_loss
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.reduction import parse_reduction

__all__ = ["GammaNLLLoss", "HingeLoss", "NLLLoss"]


class _Loss(torch.nn.Module):
    _shown: tuple[str, ...] = ("reduction",)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = parse_reduction(reduction)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, reduction: str) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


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
        return hinge_loss(
            input,
            target,
            margin=self.margin,
            squared=self.squared,
            weight=self.weight,
            reduction=self.reduction,
            normalizer=normalizer,
        )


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
        return nll_loss(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            log_input=self.log_input,
            dim=self.dim,
            normalizer=normalizer,
        )
