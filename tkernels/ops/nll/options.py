from typing import NamedTuple

import torch


class Options(NamedTuple):
    dim: int
    ignore_index: int | None
    log_input: bool
    reduction: str


def probability_floors(dtype: torch.dtype) -> tuple[float, float]:
    """PopART's least probability under the logarithm, and under the slope's division."""
    return (6.104e-5, 6.104e-5) if dtype == torch.float16 else (1e-7, 1e-10)
