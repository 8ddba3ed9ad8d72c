"""From its third step on, a training run replays the launches of its second. A replay must give a first call's bits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.launcher.choose import forget_plans
from tkernels.ops.spec import Arguments
from tkernels.perf.steps import Step
from tkernels.perf.timer import GpuTimer


def first_and_third(
    step_on: Callable[[Arguments], Step], draw: Callable[[int], Arguments], timer: GpuTimer
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The results of two calls on the values of `draw(0)`. The third has tensors of its own, and a side stream.

    The call between them has other values, so neither its tensors nor the memory that it leaves can pass for right.
    """
    forget_plans()
    first = step_on(draw(0))()
    step_on(draw(1))()
    # Drawn again, since a call may overwrite its arguments.
    original, late = draw(0), draw(2)
    step = step_on(late)
    with timer.side_stream():
        for name, value in late.items():
            if isinstance(value, Tensor):
                value.untyped_storage().copy_(original[name].untyped_storage())
        third = step()
    return first, third


def difference(first: Sequence[Tensor], third: Sequence[Tensor]) -> str:
    """Which result differs, or "" if none does."""
    for index, (one, other) in enumerate(zip(first, third, strict=True)):
        if one.shape != other.shape or not torch.all((one == other) | (one.isnan() & other.isnan())):
            return f"result {index} of a third call differs from the first call's"
    return ""
