from typing import NamedTuple


class Options(NamedTuple):
    margin: float
    squared: bool
    reduction: str
    divisor: float | None
