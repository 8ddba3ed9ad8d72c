"""Nothing is timed until it has given the right answer, on its first call and on a replayed one."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.catalog.spec import Arguments
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.choose import forget_plans
from tkernels.perf.steps import Step
from tkernels.perf.timer import GpuTimer

# The arguments, two sets of results, and the temporaries of a reference and of the comparison.
CHECK_MEMORY_FACTOR = 8


def bytes_to_check(min_traffic: int, dtype: torch.dtype) -> int:
    return CHECK_MEMORY_FACTOR * min_traffic * acc_dtype(dtype).itemsize // dtype.itemsize


def disagreement(
    actual: Sequence[Tensor], expected: Sequence[Tensor], baseline_dtype: torch.dtype | None = None
) -> str:
    """What is wrong with `actual`, or "" if nothing is.

    Errors are relative to the whole result: a mean's gradients are so small that any absolute tolerance would
    accept zeros. A baseline computes in `baseline_dtype` and may treat a kink otherwise, so it gets more room.
    """
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"result {index} has shape {list(got.shape)}, not {list(wanted.shape)}"
        if not wanted.is_floating_point():
            if not torch.equal(got, wanted):
                return f"result {index} differs"
        elif wanted.numel() and (fault := _float_fault(got, wanted, baseline_dtype)):
            return f"result {index} {fault}"
    return ""


def _float_fault(got: Tensor, wanted: Tensor, baseline_dtype: torch.dtype | None) -> str:
    if baseline_dtype is None:
        orders = [2, math.inf]
        tolerance = max(2 * torch.finfo(wanted.dtype).eps, 1e-5)
    else:
        # A baseline's gradient of many small probabilities underflows in float16, which costs it as much as bfloat16
        # does.
        eps = torch.finfo(torch.bfloat16 if baseline_dtype == torch.float16 else baseline_dtype).eps
        orders = [2]
        tolerance = max(16 * eps, 1e-3)
    # One step of a subnormal number is a rounding, however large a share of that number it is.
    step = torch.finfo(wanted.dtype).smallest_normal * torch.finfo(wanted.dtype).eps
    got = got.to(acc_dtype(wanted.dtype))
    wanted = wanted.to(acc_dtype(wanted.dtype))
    alike = (got == wanted) | ((got - wanted).abs() <= step) | (got.isnan() & wanted.isnan())
    errors = torch.where(alike, 0, got - wanted)
    values = wanted.nan_to_num(0, 0, 0)
    for order in orders:
        error, size = (float(torch.linalg.vector_norm(part, order, dtype=torch.float64)) for part in (errors, values))
        if not error <= tolerance * size:
            return f"is off by {error:.3g} in a norm of {size:.3g}"
    return ""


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
