from typing import NamedTuple


class Options(NamedTuple):
    """The mismatch value, in the field for the input's kind: no one type holds both every int64 and 0.5."""

    integer_fill: int
    float_fill: float
