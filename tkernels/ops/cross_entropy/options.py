import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide


class Options(NamedTuple):
    """A class has mass weight * (on_target * y + spread), where y is one-hot or a probability."""

    dim: int
    ignore_index: int | None
    reduction: str
    divisor: float | None
    logit_scale: float
    softcap: float | None
    z_loss: float | None
    on_target: float
    spread: float | None
    # Takes the place of the five numbers above when only the device knows one. Their Nones still hold.
    dials: Tensor | None
    kernels: bool
    # The process group whose ranks hold the other classes. `sharding.py` says what labels are then.
    group: str | None = None

    @property
    def current(self) -> tuple[float | Tensor, ...]:
        """The five numbers, from wherever they are."""
        if self.dials is not None:
            return self.dials.unbind()
        return self.logit_scale, self.softcap or 1.0, self.z_loss or 0.0, self.on_target, self.spread or 0.0


class Batch(NamedTuple):
    """Logits, with what they are scored against."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    divisor_tensor: Tensor | None
    options: Options

    @property
    def classes(self) -> int:
        return self.logits.shape[self.options.dim]

    @property
    def rows(self) -> tuple[int, ...]:
        shape, dim = self.logits.shape, self.options.dim
        return (*shape[:dim], *shape[dim + 1 :])

    @property
    def labels(self) -> Tensor | None:
        return None if self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Tensor | None:
        return self.target if self.target.is_floating_point() else None

    @property
    def must_count(self) -> bool:
        """Whether the divisor is the summed weight of the labels."""
        return self.options.divisor is None and self.divisor_tensor is None

    @property
    def two_means(self) -> bool:
        """Whether the z-loss has a divisor of its own, the rows that count. `divisor_tensor` then holds both."""
        if self.divisor_tensor is not None:
            return self.divisor_tensor.ndim == 1
        return self.must_count and has_two_means(self.weight, self.options)

    def empty_counted(self) -> Tensor | None:
        """Room for the divisors, if they have to be counted."""
        shape = (2,) if self.two_means else ()
        return self.logits.new_empty(shape, dtype=wide(self.logits.dtype)) if self.must_count else None


def has_two_means(weight: Tensor | None, options: Options) -> bool:
    """For a mean without a normalizer. The z-loss is unweighted, so the summed weights must not divide it."""
    return weight is not None and options.z_loss is not None


def balanced(weight: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """Two means as one: class weights that average 1 over the rows that count, and the number of those rows."""
    summed, rows = divisors.unbind()
    return weight.to(divisors.dtype) * (rows / torch.where(summed == 0, math.inf, summed)), rows
