"""What the user asked of the patch."""

from dataclasses import dataclass

import torch

import tkernels as tk


@dataclass(frozen=True)
class Options:
    memory_budget: int | None = None
    skip_ignored: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    fused_eval: bool = False

    @property
    def regularises(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)

    def for_evaluation(self) -> "Options":
        """An evaluation gives the stock model's loss, whether or not it is fused."""
        return Options(self.memory_budget, self.skip_ignored)

    def check(self) -> None:
        """Raise now what the first step would."""
        for name in ("skip_ignored", "fused_eval"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {flag!r}")
        loss = tk.nn.LinearCrossEntropyLoss(
            label_smoothing=self.label_smoothing, z_loss=self.z_loss, memory_budget=self.memory_budget
        )
        weight = torch.zeros(1, 1, device="cpu")
        loss(weight[:0], weight, torch.zeros(0, dtype=torch.long, device="cpu"))
