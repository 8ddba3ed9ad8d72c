"""`tk.patch` for a trainer of TRL: whether the patch reaches it, and SFT's label smoothing."""

import sys
import weakref
from typing import Any

from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl import SFTTrainer

from tkernels.integrations.language import NotFusableError, insert_base, remove_base
from tkernels.integrations.trl import api
from tkernels.integrations.trl.heads import Divergence, LogProbs

# TRL's heads belong to the process, so they stay patched while any of these is.
_patched: weakref.WeakSet[Any] = weakref.WeakSet()


def patch(trainer: Any, *, memory_budget: int | None = None, **others: Any) -> None:
    name = type(trainer).__name__
    if others:
        raise TypeError(
            f"tk.patch takes only memory_budget for this {name}, as TRL keeps its own loss and metrics; got"
            f" {', '.join(others)}"
        )
    if not _uses_a_fused_head(trainer):
        raise NotFusableError(
            f"this {name} uses neither of TRL's fused heads. The patch serves SFT, DPO, KTO, GRPO, RLOO and"
            " DistillationTrainer"
        )
    is_sft = isinstance(trainer, SFTTrainer)
    if is_sft and trainer.compute_loss_func is not None:
        raise NotFusableError(
            "compute_loss_func needs the logits. Drop it, and override compute_loss to make your loss from"
            ' model(**inputs, fused_lm_head=True).log_probs, or use Trainer with tk.patch(trainer, stats=["log_prob"])'
        )
    if is_deepspeed_zero3_enabled():  # type: ignore[no-untyped-call]
        raise NotFusableError("under TRL, DeepSpeed's ZeRO-3 frees the head's weight before the backward pass")
    api.patch(memory_budget=memory_budget)
    _patched.add(trainer)
    if is_sft:
        insert_base(trainer, _FusedSFTTrainer)


def unpatch(trainer: Any) -> None:
    if trainer in _patched:
        _patched.remove(trainer)
        remove_base(trainer)
        if not _patched:
            api.unpatch()


def _uses_a_fused_head(trainer: Any) -> bool:
    """By what the module of TRL's `compute_loss` imports. GKD's inherits from SFT's, and builds all logits."""
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and "compute_loss" in vars(kind):
            return kind.__module__ == Divergence.module or hasattr(sys.modules[kind.__module__], "add_fused_lm_head")
    return False


class _FusedSFTTrainer(SFTTrainer):  # type: ignore[misc]
    """To smooth labels, TRL builds all logits. This sends it down its fused path, with a head that smooths."""

    label_smoother: Any
    router_aux_loss_coef: float

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        head = getattr(sys.modules[LogProbs.module], LogProbs.name)
        smoother = self.label_smoother
        if smoother is None or self.args.loss_type != "nll" or not isinstance(head, LogProbs):
            return super().compute_loss(*args, **kwargs)
        aux_loss_coef = self.router_aux_loss_coef
        head.label_smoothing = smoother.epsilon
        self.label_smoother = None
        # TRL's smoothed loss leaves out the router's.
        self.router_aux_loss_coef = 0.0
        try:
            return super().compute_loss(*args, **kwargs)
        finally:
            head.label_smoothing = 0.0
            self.label_smoother = smoother
            self.router_aux_loss_coef = aux_loss_coef
