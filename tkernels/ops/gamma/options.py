"""An argument that is a Python number travels here, and None stands in its tensor's place."""

from typing import NamedTuple

import torch


class TailOptions(NamedTuple):
    a_number: float
    x_number: float
    dtype: torch.dtype
    upper: bool
    log: bool


class LossOptions(NamedTuple):
    concentration_number: float
    rate_number: float
    time_number: float
    dtype: torch.dtype
    reduction: str
