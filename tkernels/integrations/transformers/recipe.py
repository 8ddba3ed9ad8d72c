"""What the head must know in advance, as it computes the loss before the model asks for it."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.stand_in import Scaling

IGNORE_INDEX = -100


class Recipe:
    # For pickles from before these were learned.
    drops_ignored = False
    bias_name: str | None = None

    def __init__(
        self,
        scaling: Scaling,
        shifts_labels: bool,
        takes_shift_labels: bool = False,
        drops_ignored: bool = False,
        bias_name: str | None = None,
    ) -> None:
        # As floats, torch.compile(dynamic=True) would make these symbols, and fail to equate them with the model's.
        self._factors = tuple(repr(float(factor)) for factor in scaling if factor is not None)
        self.shifts_labels = shifts_labels
        self.takes_shift_labels = takes_shift_labels
        self.drops_ignored = drops_ignored
        self.bias_name = bias_name

    @property
    def scaling(self) -> Scaling:
        return Scaling(*[float(factor) for factor in self._factors])

    @property
    def softcap(self) -> float | None:
        return self.scaling.outer

    @property
    def logit_scale(self) -> float:
        return self.scaling.inner * (self.scaling.outer or 1.0)

    def later_bias(self, model: nn.Module) -> Tensor | None:
        """The tensor that the model will add to its head's output."""
        if self.bias_name is None:
            return None
        found: Any = model
        for name in self.bias_name.split("."):
            found = getattr(found, name, None)
        if not isinstance(found, Tensor):
            raise NotFusableError(f"its bias {self.bias_name} has gone: patch it again")
        return found

    def target(self, arguments: Mapping[str, Any], ignore_index: int, rows: int) -> Tensor:
        """The flat target that the model will make from the arguments of its forward, when its head gets `rows`."""
        labels: Tensor = arguments["labels"]
        if self.takes_shift_labels and arguments.get("shift_labels") is not None:
            labels = arguments["shift_labels"]
        elif self.shifts_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        labels = labels.reshape(-1)
        # A boolean index would wait for the device, to learn a count that the head's input already gives.
        return labels[(labels == ignore_index).argsort(stable=True)[:rows]] if self.drops_ignored else labels
