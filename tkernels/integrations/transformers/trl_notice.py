"""Tell the user when one of TRL's trainers goes around the patch.

TRL runs neither the model's forward nor its head, so the backbone is the one place from which it can be seen.
"""

import sys
import warnings
from types import FrameType
from typing import Any

import torch
from torch import nn

from tkernels.integrations.transformers.forwards import is_in_a_step

# A key of our own: the numbered handles of hooks do not outlast a pickle.
_KEY: Any = "tkernels"


def watch_backbone(model: Any) -> None:
    if model.base_model is not model:
        model.base_model._forward_pre_hooks[_KEY] = notice_trl


def stop_watching(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_KEY, None)


def notice_trl(backbone: nn.Module, args: tuple[Any, ...]) -> None:
    if torch.is_grad_enabled() and not is_in_a_step():
        _warn_if_trl_called()


# Marked like this, it runs once while the model is compiled, with TRL on the stack just the same.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_if_trl_called() -> None:
    frame: FrameType | None = sys._getframe() if "trl" in sys.modules else None
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("trl."):
        frame = frame.f_back
    if frame is not None:
        warnings.warn(
            "tkernels.integrations.transformers.patch(model) and its options do nothing under this TRL trainer, which"
            " computes the loss in a head of its own. Call tkernels.integrations.trl.patch() instead.",
            stacklevel=1,
        )
