from torch import Tensor

from tkernels.host import arguments
from tkernels.host.labels import parse_ignore_index
from tkernels.host.module import WeightedLoss
from tkernels.ops.sigmoid.api import binary_cross_entropy_with_logits, parse_focus, sigmoid_focal_loss


class BCEWithLogitsLoss(WeightedLoss):
    """`tkernels.binary_cross_entropy_with_logits` as a module. `weight` and `pos_weight` are buffers."""

    pos_weight: Tensor | None

    def __init__(
        self, weight: Tensor | None = None, *, pos_weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        if pos_weight is not None:
            arguments.require_tensor("pos_weight", pos_weight, arguments.REALS)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, pos_weight=self.pos_weight, normalizer=normalizer, **self._options()
        )


class SigmoidFocalLoss(WeightedLoss):
    """`tkernels.sigmoid_focal_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        *,
        alpha: float | None = 0.25,
        gamma: float = 2.0,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        self.alpha, self.gamma = parse_focus(alpha, gamma)
        self.ignore_index = parse_ignore_index(ignore_index)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return sigmoid_focal_loss(input, target, weight=self.weight, normalizer=normalizer, **self._options())
