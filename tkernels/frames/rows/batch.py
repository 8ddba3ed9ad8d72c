"""Logits with all that they are scored against, and the options that every loss on rows has."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments, labels
from tkernels.host.reduction import parse_normalizer, parse_reduction
from tkernels.launcher.layout import Number


class Settings(NamedTuple):
    """The frame's options, as the user gave them."""

    ignore_index: int | None = -100
    reduction: str = "mean"
    normalizer: Number | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class Common(NamedTuple):
    """The frame's options, checked."""

    dim: int
    ignore_index: int | None
    reduction: str
    logit_scale: Number
    softcap: Number | None
    kernels: bool
    # The process group whose ranks hold the other classes. `sharding.py` says what labels are then.
    group: str | None = None

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.logit_scale, Tensor) or self.logit_scale != 1


class Window(NamedTuple):
    """Where a tile lies among a linear head's classes. Labels stay those of the whole head.

    Attributes:
        is_first: Whether no other tile of these rows has come before it.
        label_logits: One for each row, which the kernels read in the place of the tile's own.
    """

    first_class: int = 0
    is_first: bool = True
    label_logits: Tensor | None = None


class Batch(NamedTuple):
    """`options` are the loss's own. `other` is a second matrix of the logits' shape, which gets no gradient.

    Without a `target`, every row counts.

    Without a `divisor`, the mean counts one: the summed weights of the labels. If the loss has an unweighted term
    beside class weights, that term has a mean of its own, over the rows that count, and `divisor` then holds both.
    """

    logits: Tensor
    target: Tensor | None
    weight: Tensor | None
    divisor: Number | None
    common: Common
    options: Any
    other: Tensor | None = None
    window: Window | None = None

    @property
    def operands(self) -> tuple[Any, ...]:
        """What an operator takes. Windows exist only inside one."""
        return self[:-1]

    @property
    def classes(self) -> int:
        return self.logits.shape[self.common.dim]

    @property
    def good_labels(self) -> int:
        """How many values a label that counts can have."""
        return self.classes + (self.common.group is not None)

    @property
    def rows(self) -> tuple[int, ...]:
        shape, dim = self.logits.shape, self.common.dim
        return (*shape[:dim], *shape[dim + 1 :])

    @property
    def labels(self) -> Tensor | None:
        return None if self.target is None or self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Tensor | None:
        return self.target if self.labels is None else None

    @property
    def has_two_divisors(self) -> bool:
        return isinstance(self.divisor, Tensor) and self.divisor.ndim == 1

    def part(self, rows: tuple[slice, ...] | slice) -> "Batch":
        """For classes that come last."""
        logits, target, other = (None if x is None else x[rows] for x in (self.logits, self.target, self.other))
        return Batch._make((logits, target, *self[2:-2], other, self.window))


def parse_settings(settings: Settings, input: Tensor, dim: int) -> tuple[Number | None, Common]:
    """The divisor, and the other options."""
    logit_scale = arguments.finite_number("logit_scale", settings.logit_scale)
    softcap = None if settings.softcap is None else arguments.finite_number("softcap", settings.softcap)
    if softcap is not None and not arguments.holds(softcap > 0):
        raise ValueError(f"softcap must be positive, or None; got {softcap}")
    ignore_index, reduction = labels.parse_ignore_index(settings.ignore_index), parse_reduction(settings.reduction)
    numbers = arguments.as_number(logit_scale, input), arguments.as_number(softcap, input)
    common = Common(dim, ignore_index, reduction, *numbers, uses_kernels(input))
    return parse_normalizer(settings.normalizer, reduction, input), common


def balanced(weight: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """Two means as one: class weights that average 1 over the rows that count, and the number of those rows."""
    summed, rows = divisors.unbind()
    return weight.to(divisors.dtype) * (rows / torch.where(summed == 0, math.inf, summed)), rows
