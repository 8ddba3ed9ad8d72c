import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from tkernels.frames.options import SLOTS, Fields

if TYPE_CHECKING:
    from tkernels.frames.elementwise.launches import Launches


class TargetRule(NamedTuple):
    """`is_broken` finds the bad elements of a target in torch, as the formula's `is_bad_target` does in a kernel."""

    text: str
    is_broken: Callable[[Tensor], Tensor]


@dataclass(eq=False)
class ElementFormula:
    """A loss for each element of an input and of a target of its shape. One of weight 0 costs 0 whatever it holds.

    Attributes:
        name: Of the operators and the kernel.
        options: A NamedTuple. Its fields of type Number may change at every step without a new binary or graph.
        reference: Takes the input in the wide type, the target and the options, and gives each element's loss.
        formula: A module with the device function `terms(input, target, *numbers, FLAGS) -> loss, slope`. It is
            imported at the first launch, so that a declaration needs no Triton. If a call has an `other` tensor, both
            `terms` and `reference` get it as one more argument.
        byte_slope: Whether, with these options, each slope is -1, 0, 1 or NaN. The forward then saves it in a byte,
            and the backward need not read the input and the target again.
        width: 4 if an element is the four numbers along the last axis, as a box is. `terms` then takes and gives
            tuples for the input, the target and the slope.
        takes_labels: Whether the target may instead hold a class for each row of the last axis, or -1 for none. The
            formula sees a one-hot target that is never stored.
        target_rule: What a target must be wherever its weight is not 0. One that breaks it stops the step.
        is_heavy: Whether the formula is so long that a thread has registers for only half as many elements.
    """

    name: str
    options: type[Any]
    reference: Callable[..., Tensor]
    formula: str
    byte_slope: Callable[[Any], bool] = lambda options: False
    _: KW_ONLY
    width: int = 1
    takes_labels: bool = False
    target_rule: TargetRule | None = None
    is_heavy: bool = False

    def __post_init__(self) -> None:
        self.fields = Fields(self.options, len(SLOTS))

    @functools.cached_property
    def launches(self) -> "Launches":
        from tkernels.frames.elementwise.launches import Launches

        return Launches(self)

    def elements(self, input: Tensor) -> tuple[int, ...]:
        """The shape of the unreduced loss."""
        return input.shape if self.width == 1 else input.shape[:-1]
