from typing import Any, NamedTuple

from torch import Tensor

from tkernels.launcher.layout import Number

BACKGROUND = -1


class Batch(NamedTuple):
    """A checked call. `other` is a further operand of the formula, and `options` are the loss's own.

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
