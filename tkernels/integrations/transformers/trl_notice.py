"""Tell the user when another library goes around the patch: TRL's trainers, or a forward such as Liger's.

They run neither the patched forward nor the head, so the backbone is the one place from which they can be seen.
"""

import inspect
from typing import Any

import torch
from torch import nn

from tkernels.integrations.transformers.callers import is_under_trl
from tkernels.integrations.transformers.errors import LIGER_ADVICE, ObjectiveError, warn_idle
from tkernels.integrations.transformers.forwards import Link, is_in_a_call
from tkernels.integrations.transformers.override import Override

# A key of our own: the numbered handles of hooks do not outlast a pickle.
_KEY: Any = "tkernels"
_LINK = "_tkernels_link"
_TRL = (
    "this TRL trainer computes the loss in a head of its own, around tkernels.integrations.transformers.patch(model)."
    " Call tkernels.integrations.trl.patch() instead, which has no label_smoothing or z_loss"
)


def watch_backbone(model: Any, link: Link) -> None:
    if model.base_model is not model:
        model.base_model._forward_pre_hooks[_KEY] = notice_trl
        vars(model.base_model)[_LINK] = link


def stop_watching(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_KEY, None)
    vars(module).pop(_LINK, None)


def notice_trl(backbone: nn.Module, args: tuple[Any, ...]) -> None:
    """Pickles of patched models hold this function by its name."""
    if not torch.is_grad_enabled() or is_in_a_call():
        return
    link: Link | None = getattr(backbone, _LINK, None)
    reason = _TRL if is_under_trl() else None if link is None else _replacement_of(link.model)
    if reason is not None:
        if link is not None and link.regularises and backbone.training:
            raise ObjectiveError(reason)
        warn_idle(reason)


def _replacement_of(model: nn.Module | None) -> str | None:
    """None where the backbone has only been called by itself."""
    if model is None or isinstance(model.forward, Override):
        return None
    forward = inspect.unwrap(model.forward, stop=lambda inner: isinstance(inner, Override))
    owner = getattr(forward, "__module__", None) or ""
    if owner.startswith("tkernels.") or owner == type(model).forward.__module__:
        return None
    advice = LIGER_ADVICE if owner.startswith("liger_kernel.") else "Leave the model's forward to the patch"
    return f"{owner} has replaced the patched forward. {advice}"
