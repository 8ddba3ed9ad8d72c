from torch import Tensor

from tkernels.host import arguments
from tkernels.host.module import ClassLoss
from tkernels.ops.nll.api import nll_loss


class NLLLoss(ClassLoss):
    """`tkernels.nll_loss` as a module. `weight` is a buffer."""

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
