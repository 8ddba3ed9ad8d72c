"""What an elementwise loss declares, and a call of it that has been checked."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tkernels.launcher.layout import Number
from tkernels.launcher.plan import Pressure
from tkernels.templates.options import SLOTS, Fields

BACKGROUND = -1


class TargetRule(NamedTuple):
    """`is_broken` finds the bad elements of a target in torch, as the device function `is_bad` does in a kernel."""

    text: str
    is_broken: Callable[[Tensor], Tensor]
    is_bad: Any


@dataclass(eq=False)
class ElementSpec:
    """A loss for each element of an input and of a target of its shape. One of weight 0 costs 0 whatever it holds.

    Attributes:
        name: Of the operators and the kernel.
        options: A NamedTuple. Its fields of type Number may change at every step without a new binary or graph.
        reference: Takes the input in float32 or float64, the target and the options, and gives each element's loss.
        loss_fn: The device function (input, target, *numbers, FLAGS) -> loss, grad. If a call has an `other` tensor,
            both it and `reference` get that as one more argument.
        byte_grad: Whether, with these options, each gradient is -1, 0, 1 or NaN. The forward then saves it in a byte,
            and the backward need not read the input and the target again.
        width: 4 if an element is the four numbers along the last axis, as a box is. `loss_fn` then takes and gives
            tuples for the input, the target and the gradient.
        takes_labels: Whether the target may instead hold a class for each row of the last axis, or -1 for none.
            `loss_fn` sees a one-hot target that is never stored.
        target_rule: What a target must be wherever its weight is not 0. One that breaks it stops the step.
        register_pressure: Above "low", a thread takes only half as many elements.
        is_custom: Whether it is a user's. Its `loss_fn` then takes each flag as an argument of its own, in the place
            of FLAGS, and its operators have a namespace apart.
    """

    name: str
    options: type[Any]
    reference: Callable[..., Tensor]
    loss_fn: Any
    _: KW_ONLY
    byte_grad: Callable[[Any], bool] = lambda options: False
    width: int = 1
    takes_labels: bool = False
    target_rule: TargetRule | None = None
    register_pressure: Pressure = "low"
    is_custom: bool = False

    def __post_init__(self) -> None:
        self.fields = Fields(self.options, len(SLOTS))

    def elements(self, input: Tensor) -> tuple[int, ...]:
        """The shape of the unreduced loss."""
        return input.shape if self.width == 1 else input.shape[:-1]


class Batch(NamedTuple):
    """A checked call. `other` is a further operand of the loss, and `options` are the loss's own.

    Without a `divisor`, the mean counts one. `ignore_index` is None unless the target holds labels.
    """

    input: Tensor
    target: Tensor
    weight: Tensor | None
    other: Tensor | None
    divisor: Number | None
    reduction: str
    ignore_index: int | None
    options: Any

    @property
    def has_labels(self) -> bool:
        return self.target.ndim < self.input.ndim

    @property
    def is_counted(self) -> bool:
        """Whether only the device can know the divisor."""
        return self.divisor is None and self.ignore_index is not None
