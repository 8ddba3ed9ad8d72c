import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch

from tkernels.frames.options import SLOTS, Fields

if TYPE_CHECKING:
    from tkernels.frames.rows.launches import Launches


def never(options: Any) -> bool:
    return False


@dataclass(eq=False)
class RowFormula:
    """Values for each row of logits, which the frame has scaled and capped. This is all that the kernels need.

    Attributes:
        name: Of the operators and the kernels.
        options: A NamedTuple. Up to three fields of type Number may change at every step.
        reference: The same values in differentiable torch.
        formula: A module with the device functions of `kernels.records.Formula`, and STATS, the count of their stats.
            It is imported at the first launch.
        saved: How many numbers of a row its gradient needs.
        before: The module of a formula that must sweep each row first.
        reads_every_weight: Whether it needs the weights of all classes, and not only the label's.
        gradient_reads_logits: False if the saved numbers are all that the gradient needs. Its tiles then hold zeros.
        mean_counts_rows: Whether a mean divides by the rows that count, even with class weights.
        is_lean: Whether registers can hold a row of 64 kB for its gradient, so that the fused form reads it once.
        is_heavy: Whether, with these options and logits of this type, a thread has registers for only half as many.
        bounded_formula: A shorter formula for lean options and 16-bit logits under a cap of at most 60. Its z is good
            to cap * 2^-20, and is not -inf outside a tile's mask.
        takes_tiles: Whether a linear head may give it a row in parts, which saves products. Its `of_tile` and
            `gradient` must then do without the label's logit, and without a column's number among all the classes.
    """

    name: str
    options: type[Any]
    reference: Callable[..., Any]
    formula: str
    _: KW_ONLY
    saved: int
    before: str | None = None
    reads_every_weight: Callable[[Any], bool] = never
    gradient_reads_logits: bool = True
    mean_counts_rows: bool = False
    is_lean: Callable[[Any], bool] = never
    is_heavy: Callable[[Any, torch.dtype], bool] = lambda options, dtype: False
    bounded_formula: str | None = None
    takes_tiles: bool = False

    def __post_init__(self) -> None:
        self.fields = Fields(self.options, len(SLOTS) - 2)

    @functools.cached_property
    def launches(self) -> "Launches":
        from tkernels.frames.rows.launches import Launches

        return Launches(self)
