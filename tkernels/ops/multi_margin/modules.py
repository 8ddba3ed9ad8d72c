from torch import Tensor

from tkernels.host.module import ClassLoss
from tkernels.ops.multi_margin.api import multi_margin_loss, parse_options


class MultiMarginLoss(ClassLoss):
    """`tkernels.multi_margin_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        rule: str = "sum",
        margin: float = 1.0,
        squared: bool = False,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.rule, self.margin, self.squared = parse_options(rule, margin, squared)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return multi_margin_loss(input, target, self.weight, normalizer=normalizer, **self._options())
