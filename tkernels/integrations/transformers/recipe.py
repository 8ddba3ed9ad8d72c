"""What the head must know in advance, as it computes the loss before the model asks for it."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tkernels.integrations.transformers.stand_in import Scaling

IGNORE_INDEX = -100


class Recipe:
    def __init__(self, scaling: Scaling, shifts_labels: bool, takes_shift_labels: bool = False) -> None:
        # As floats, torch.compile(dynamic=True) would make these symbols, and fail to equate them with the model's.
        self._factors = tuple(repr(float(factor)) for factor in scaling if factor is not None)
        self.shifts_labels = shifts_labels
        self.takes_shift_labels = takes_shift_labels

    @property
    def scaling(self) -> Scaling:
        return Scaling(*[float(factor) for factor in self._factors])

    @property
    def softcap(self) -> float | None:
        return self.scaling.outer

    @property
    def logit_scale(self) -> float:
        return self.scaling.inner * (self.scaling.outer or 1.0)

    def target(self, arguments: Mapping[str, Any], ignore_index: int) -> Tensor:
        """The flat target that the model will make from the arguments of its forward."""
        labels: Tensor = arguments["labels"]
        if self.takes_shift_labels and arguments.get("shift_labels") is not None:
            labels = arguments["shift_labels"]
        elif self.shifts_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        return labels.reshape(-1)
