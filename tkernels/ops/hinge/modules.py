from torch import Tensor

from tkernels.host import arguments
from tkernels.host.module import WeightedLoss
from tkernels.ops.hinge.api import hinge_loss


class HingeLoss(WeightedLoss):
    """`tkernels.hinge_loss` as a module. `weight` is a buffer."""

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
