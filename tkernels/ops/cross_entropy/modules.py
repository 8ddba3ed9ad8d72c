import torch
from torch import Tensor

from tkernels.frames.rows.batch import Settings, parse_settings
from tkernels.host import arguments
from tkernels.host.module import ClassLoss
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.cross_entropy.options import options_for


class SoftmaxLoss(ClassLoss):
    def __init__(self, weight: Tensor | None, settings: Settings, label_smoothing: float, z_loss: float) -> None:
        super().__init__(weight, settings.ignore_index, settings.reduction)
        no_input = torch.empty(0, device="cpu")
        parse_settings(settings, no_input, dim=0)
        options_for(label_smoothing, z_loss, no_input, None)
        self.label_smoothing = label_smoothing
        self.logit_scale = settings.logit_scale
        self.softcap = settings.softcap
        self.z_loss = z_loss


class CrossEntropyLoss(SoftmaxLoss):
    """`tkernels.cross_entropy` as a module. `weight` is a buffer."""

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
        super().__init__(weight, Settings(ignore_index, reduction, None, logit_scale, softcap), label_smoothing, z_loss)
        self.dim = arguments.integer("dim", dim)
        self.inplace = arguments.flag("inplace", inplace)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, self.weight, normalizer=normalizer, **self._options())
