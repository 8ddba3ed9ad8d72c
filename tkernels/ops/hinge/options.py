from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    margin: float
    # Takes the place of `margin` in a compiled graph whose margin changes.
    margin_tensor: Tensor | None
    squared: bool
    reduction: str
    divisor: float | None
