"""Put the patch on TRL, and take it off."""

import importlib
import sys

import torch

import tkernels as tk
from tkernels.integrations.trl.divergence import Divergence
from tkernels.integrations.trl.idle import stop_watching, watch_trainers
from tkernels.integrations.trl.log_probs import LogProbs
from tkernels.integrations.trl.replacement import Replacement

_KINDS = (LogProbs, Divergence)


def patch(*, memory_budget: int | None = None) -> None:
    """Make TRL's trainers in this process run their language-modelling heads through tkernels.

    SFT, DPO, KTO, GRPO and RLOO then use `tk.linear_token_stats`, and DistillationTrainer uses
    `tk.linear_distill_loss`. Call it before or after building a trainer. Patching again replaces the budget.
    A call that the ops cannot take, as under DeepSpeed's ZeRO-3, goes to TRL's own function, with one warning.
    A trainer that uses neither head, such as ORPO's, warns after its first step.

    Args:
        memory_budget: The bytes that a head may hold beside its gradients, as in those two ops.

    Raises:
        ImportError: TRL is not installed.
        RuntimeError: This TRL's heads are not those of versions 1.17 to 1.20. Nothing has been changed.
    """
    _check_budget(memory_budget)
    replacements = [_replacement(kind, memory_budget) for kind in _KINDS]
    for replacement in replacements:
        setattr(sys.modules[replacement.module], replacement.name, replacement)
    watch_trainers(replacements)


def unpatch() -> None:
    """Undo `patch`. A TRL that is not patched stays as it is."""
    stop_watching()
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
            " those of TRL 1.17 to 1.20. Nothing has been changed"
        )
    return replacement


def _check_budget(memory_budget: int | None) -> None:
    """Raise now what the first step would."""
    weight = torch.zeros(1, 1, device="cpu")
    loss = tk.nn.LinearCrossEntropyLoss(memory_budget=memory_budget)
    loss(weight[:0], weight, torch.zeros(0, dtype=torch.long, device="cpu"))
