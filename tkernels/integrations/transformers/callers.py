"""What the library that called the model wants of it. No argument says so, and only the stack can tell.

A function marked as constant runs once while the model is compiled, with that library on the stack just the same.
"""

import sys
from collections.abc import Iterator
from types import FrameType

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_under_trl() -> bool:
    return any(_frames_of("trl"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def reader_of_logits() -> str | None:
    """The function of TRL or PEFT that passes labels and still reads `output.logits`, if one is calling."""
    for frame in _frames_of("trl", "peft"):
        # Context-aware prompt tuning hands the output to another function, which reads them.
        if "logits" in frame.f_code.co_names or frame.f_code.co_name == "_cpt_forward":
            return f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"
    return None


def wants_predictions() -> bool:
    """Whether Trainer keeps this evaluation's logits. A compiled model serves both kinds, so its graph breaks."""
    return bool(_is_evaluated_by_trainer() and _keeps_logits())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_evaluated_by_trainer() -> bool:
    return any(_prediction_steps())


@torch.compiler.disable(reason="Trainer decides at each evaluation whether it keeps the logits")  # type: ignore[untyped-decorator]
def _keeps_logits() -> bool:
    return any(not frame.f_locals.get("prediction_loss_only") for frame in _prediction_steps())


def _prediction_steps() -> Iterator[FrameType]:
    return (frame for frame in _frames_of("transformers") if frame.f_code.co_name == "prediction_step")


def _frames_of(*packages: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            yield frame
        frame = frame.f_back
