"""Nothing is timed until it has given the right answer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.host.arguments import wide

# The arguments, two sets of results, and the temporaries of a reference and of the comparison.
FLOORS_TO_CHECK = 8


def bytes_to_check(floor_bytes: int, dtype: torch.dtype) -> int:
    return FLOORS_TO_CHECK * floor_bytes * wide(dtype).itemsize // dtype.itemsize


def disagreement(actual: Sequence[Tensor], expected: Sequence[Tensor], peer_dtype: torch.dtype | None = None) -> str:
    """What is wrong with `actual`, or "" if nothing is.

    Errors are relative to the whole result: a mean's gradients are so small that any absolute tolerance would
    accept zeros. A peer computes in `peer_dtype` and may treat a kink otherwise, so it gets more room.
    """
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"result {index} has shape {list(got.shape)}, not {list(wanted.shape)}"
        if not wanted.is_floating_point():
            if not torch.equal(got, wanted):
                return f"result {index} differs"
        elif wanted.numel() and (fault := _float_fault(got, wanted, peer_dtype)):
            return f"result {index} {fault}"
    return ""


def _float_fault(got: Tensor, wanted: Tensor, peer_dtype: torch.dtype | None) -> str:
    if peer_dtype is None:
        orders, tolerance = [2, math.inf], max(2 * torch.finfo(wanted.dtype).eps, 1e-5)
    else:
        # A peer's gradient of many small probabilities underflows in float16, which costs it as much as bfloat16 does.
        eps = torch.finfo(torch.bfloat16 if peer_dtype == torch.float16 else peer_dtype).eps
        orders, tolerance = [2], max(16 * eps, 1e-3)
    # One step of a subnormal number is a rounding, however large a share of that number it is.
    step = torch.finfo(wanted.dtype).smallest_normal * torch.finfo(wanted.dtype).eps
    got, wanted = got.to(wide(wanted.dtype)), wanted.to(wide(wanted.dtype))
    alike = (got == wanted) | ((got - wanted).abs() <= step) | (got.isnan() & wanted.isnan())
    errors, values = torch.where(alike, 0, got - wanted), wanted.nan_to_num(0, 0, 0)
    for order in orders:
        error, size = (float(torch.linalg.vector_norm(part, order, dtype=torch.float64)) for part in (errors, values))
        if not error <= tolerance * size:
            return f"is off by {error:.3g} in a norm of {size:.3g}"
    return ""
