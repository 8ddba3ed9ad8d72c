from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tkernels.frames.linear_head.layer import parse_budget
from tkernels.frames.rows import Settings
from tkernels.host import arguments
from tkernels.ops.cross_entropy.modules import SoftmaxLoss
from tkernels.ops.linear_cross_entropy.api import linear_cross_entropy
from tkernels.ops.token_stats.options import parse_stats


class LinearCrossEntropyLoss(SoftmaxLoss):
    """`tkernels.linear_cross_entropy` as a module. `weight` is a buffer, and the head stays the model's."""

    # Older pickles lack it.
    stats: Sequence[str] = ()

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
        stats: Sequence[str] = (),
    ) -> None:
        super().__init__(weight, Settings(ignore_index, reduction, None, logit_scale, softcap), label_smoothing, z_loss)
        parse_budget(memory_budget)
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)
        self.stats = parse_stats(stats)

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        given = {"linear_bias": linear_bias, "weight": self.weight, "normalizer": normalizer, **self._options()}
        return linear_cross_entropy(input, linear_weight, target, **given)
