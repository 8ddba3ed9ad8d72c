from typing import NamedTuple

from torch import Tensor

from tkernels.frames.rows.frame import OptionsFor
from tkernels.host import arguments
from tkernels.launcher.layout import Number


class Options(NamedTuple):
    """A class gets the target weight * (on_target * y + spread). y is one-hot, or a probability if `soft`."""

    z_loss: Number | None
    on_target: Number
    spread: Number | None
    soft: bool


def options_for(label_smoothing: float, z_loss: float, input: Tensor, target: object) -> OptionsFor:
    smoothing = arguments.finite_number("label_smoothing", label_smoothing)
    if not arguments.holds(smoothing >= 0, smoothing <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1; got {smoothing}")
    z_loss = arguments.finite_number("z_loss", z_loss)
    if not arguments.holds(z_loss >= 0):
        raise ValueError(f"z_loss must not be negative; got {z_loss}")
    soft = isinstance(target, Tensor) and target.is_floating_point()

    def options(classes: int | Tensor) -> Options:
        # torch 2.11 would fix the value of a symbolic float that met any arithmetic before it became a tensor.
        share = arguments.as_number(smoothing, input)
        count = classes if isinstance(classes, Tensor) else max(classes, 1)
        spread = None if arguments.surely(smoothing == 0) else share / count
        return Options(None if arguments.surely(z_loss == 0) else z_loss, 1 - share, spread, soft)

    return options
