import math
from typing import NamedTuple

import torch

from tkernels.host.arguments import surely


class TargetAssignOptions(NamedTuple):
    """The mismatch value, in the field for the input's kind: no one type holds both every int64 and 0.5."""

    integer_fill: int
    float_fill: float


def require_fit(fill: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point and surely(abs(fill) > torch.finfo(dtype).max) and abs(fill) < math.inf:
        raise ValueError(f"mismatch_value must fit input's type, {dtype}; got {fill}")
