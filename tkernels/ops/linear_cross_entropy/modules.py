from torch import Tensor

from tkernels.frames.rows import Settings
from tkernels.host import arguments
from tkernels.ops.cross_entropy.modules import SoftmaxLoss
from tkernels.ops.linear_cross_entropy.api import linear_cross_entropy


class LinearCrossEntropyLoss(SoftmaxLoss):
    """`tkernels.linear_cross_entropy` as a module. `weight` is a buffer, and the head stays the model's."""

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
        super().__init__(weight, Settings(ignore_index, reduction, None, logit_scale, softcap), label_smoothing, z_loss)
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
