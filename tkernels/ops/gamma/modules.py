from torch import Tensor

from tkernels.host.module import Loss
from tkernels.ops.gamma.api import gamma_nll_loss


class GammaNLLLoss(Loss):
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
