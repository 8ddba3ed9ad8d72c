from torch import Tensor

from tkernels.host.module import Loss
from tkernels.ops.box_iou.api import box_iou_loss, parse_options


class BoxIoULoss(Loss):
    """`tkernels.box_iou_loss` as a module. `weight` belongs to a batch's pairs, so goes to the call."""

    def __init__(self, *, kind: str = "giou", eps: float = 1e-7, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.kind, self.eps = parse_options(kind, eps)

    def forward(
        self, input: Tensor, target: Tensor, *, weight: Tensor | None = None, normalizer: float | Tensor | None = None
    ) -> Tensor:
        return box_iou_loss(input, target, weight=weight, normalizer=normalizer, **self._options())
