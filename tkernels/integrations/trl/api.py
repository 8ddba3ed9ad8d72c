"""Put the patch on TRL, and take it off."""

import functools
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tkernels as tk
from tkernels.integrations.trl.heads import Divergence, LogProbs, Replacement

_KINDS = (LogProbs, Divergence)
_BASE_TRAINER_MODULE = "trl.trainer.base_trainer"


def patch(*, memory_budget: int | None = None) -> None:
    """Make TRL's trainers in this process run their language-modelling heads through tkernels.

    SFT, DPO, KTO, GRPO and RLOO then use `tk.linear_token_stats`, and DistillationTrainer uses
    `tk.linear_distill_loss`. Call it before or after building a trainer. Patching again replaces the budget.
    A call that the ops cannot take, as under DeepSpeed's ZeRO-3, goes to TRL's own function, with one warning.
    A trainer that uses neither head, such as ORPO's, warns after its first step. `tk.patch(trainer)` calls
    this, but refuses such a trainer at once, and also fuses SFT's label smoothing.

    Args:
        memory_budget: The bytes that a head may hold beside its gradients, as in those two ops.

    Raises:
        ImportError: TRL is not installed.
        RuntimeError: This TRL's heads are not those of versions 1.17 to 1.21. Nothing has been changed.
    """
    # The module raises now what the first step would.
    tk.nn.LinearCrossEntropyLoss(memory_budget=memory_budget)
    replacements = [_replacement(kind, memory_budget) for kind in _KINDS]
    for replacement in replacements:
        setattr(sys.modules[replacement.module], replacement.name, replacement)
    _watch_trainers(replacements)


def unpatch() -> None:
    """Undo `patch`. A TRL that is not patched stays as it is."""
    _stop_watching()
    for kind in _KINDS:
        module = sys.modules.get(kind.module)
        if isinstance(found := getattr(module, kind.name, None), Replacement):
            setattr(module, kind.name, found.stock)


def _replacement(kind: type[Replacement], memory_budget: int | None) -> Replacement:
    version = importlib.import_module("trl").__version__
    try:
        found = getattr(importlib.import_module(kind.module), kind.name, None)
    except ModuleNotFoundError as error:
        if error.name != kind.module:
            raise
        found = None
    replacement = kind(found.stock if isinstance(found, Replacement) else found, memory_budget)
    if not replacement.fits_stock():
        raise RuntimeError(
            f"tkernels cannot patch TRL {version}: {kind.module}.{kind.name} is missing, or its parameters are not"
            " those of TRL 1.17 to 1.21. Nothing has been changed"
        )
    return replacement


def _watch_trainers(replacements: Sequence[Replacement]) -> None:
    """Tell the user of a trainer that calls neither replacement.

    TRL's base class only inherits `train`. This gives it one of its own, which all its trainers then have.
    """
    from transformers import Trainer, TrainerCallback

    class Notice(TrainerCallback):
        def __init__(self, name: str) -> None:
            self.name: str | None = name

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if self.name is not None and not any(each.has_trained for each in replacements):
                _warn(self.name)
            self.name = None

    @functools.wraps(Trainer.train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        for each in replacements:
            each.begin(trainer.args)
        notice = Notice(type(trainer).__name__)
        trainer.add_callback(notice)
        try:
            return super(base, trainer).train(*args, **kwargs)
        finally:
            trainer.remove_callback(notice)

    _stop_watching()
    base: Any = getattr(importlib.import_module(_BASE_TRAINER_MODULE), "_BaseTrainer", None)
    if base is not None and "train" not in vars(base):
        vars(train)["watches"] = True
        base.train = train


def _stop_watching() -> None:
    base: Any = getattr(sys.modules.get(_BASE_TRAINER_MODULE), "_BaseTrainer", None)
    if base is not None and hasattr(vars(base).get("train"), "watches"):
        del base.train


def _warn(trainer: str) -> None:
    warnings.warn(
        f"tkernels saves nothing under this {trainer}, whose first step went through neither of TRL's fused heads."
        " Its result is TRL's own. The patch serves SFT without compute_loss_func, DPO, KTO, GRPO, RLOO and"
        " DistillationTrainer. For SFT's label_smoothing_factor, call tk.patch(trainer).",
        stacklevel=1,
    )
