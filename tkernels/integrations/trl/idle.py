"""Tell the user of a trainer that calls neither replacement."""

import functools
import importlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tkernels.integrations.trl.replacement import Replacement

_MODULE = "trl.trainer.base_trainer"


def watch_trainers(replacements: Sequence[Replacement]) -> None:
    """TRL's base class only inherits `train`. This gives it one of its own, which all its trainers then have."""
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

    stop_watching()
    base: Any = getattr(importlib.import_module(_MODULE), "_BaseTrainer", None)
    if base is not None and "train" not in vars(base):
        vars(train)["watches"] = True
        base.train = train


def stop_watching() -> None:
    base: Any = getattr(sys.modules.get(_MODULE), "_BaseTrainer", None)
    if base is not None and hasattr(vars(base).get("train"), "watches"):
        del base.train


def _warn(trainer: str) -> None:
    warnings.warn(
        f"tkernels saves nothing under this {trainer}, whose first step went through neither of TRL's fused heads."
        " Its result is TRL's own. The patch serves SFT without label_smoothing_factor or compute_loss_func, DPO, KTO,"
        " GRPO, RLOO and DistillationTrainer.",
        stacklevel=1,
    )
