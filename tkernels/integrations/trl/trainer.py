"""`tk.patch` for a trainer of TRL: whether the patch reaches it, and SFT's label smoothing."""

import sys
import weakref
from typing import Any

from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl import SFTTrainer

from tkernels.integrations.language import NotFusableError, insert_base, remove_base
from tkernels.integrations.transformers.trainer import is_stock_smoother, require_stock_smoother
from tkernels.integrations.trl import api
from tkernels.integrations.trl.heads import Divergence, LogProbs

# TRL's heads belong to the process, so they stay patched while any of these is.
_patched: weakref.WeakSet[Any] = weakref.WeakSet()
# The head of a patch that the user put on the whole process, and which outlasts the trainers'.
_before: list[LogProbs] = []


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
    if is_sft and trainer.label_smoother is not None:
        require_stock_smoother(trainer.label_smoother)
    if is_deepspeed_zero3_enabled():  # type: ignore[no-untyped-call]
        raise NotFusableError("under TRL, DeepSpeed's ZeRO-3 frees the head's weight before the backward pass")
    if not _patched:
        _before[:] = [head for head in [_current_head()] if isinstance(head, LogProbs)]
    api.patch(memory_budget=memory_budget)
    _patched.add(trainer)
    if is_sft:
        insert_base(trainer, _FusedSFTTrainer)


def unpatch(trainer: Any) -> None:
    if trainer in _patched:
        _patched.remove(trainer)
        remove_base(trainer)
        if not _patched and _before:
            api.patch(memory_budget=_before.pop().memory_budget)
        elif not _patched:
            api.unpatch()


def _current_head() -> object:
    return getattr(sys.modules.get(LogProbs.module), LogProbs.name, None)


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
        head = _current_head()
        smoother = self.label_smoother
        if not is_stock_smoother(smoother) or self.args.loss_type != "nll" or not isinstance(head, LogProbs):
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
