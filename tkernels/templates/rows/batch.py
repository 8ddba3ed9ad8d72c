"""Logits with all that they are scored against, and the options that every loss on rows has."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments, labels
from tkernels.host.reduction import parse_normalizer, parse_reduction
from tkernels.launcher.layout import Number


class RowOptions(NamedTuple):
    """The template's options, as the user gave them."""

    ignore_index: int | None = -100
    reduction: str = "mean"
    normalizer: Number | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class ParsedRowOptions(NamedTuple):
    """The template's options, checked. The scale and the cap may both be contiguous tensors of the rows' shape."""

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

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "ParsedRowOptions":
        """With `change` made to the scale and the cap, if each row has its own."""
        scale, cap = self.logit_scale, self.softcap
        if not isinstance(scale, Tensor) or scale.ndim == 0:
            return self
        return self._replace(logit_scale=change(scale), softcap=change(cap) if isinstance(cap, Tensor) else cap)

    def part(self, rows: tuple[slice, ...] | slice) -> "ParsedRowOptions":
        return self.map_rows(lambda numbers: numbers[rows])

    def beside(self, logits: Tensor) -> "ParsedRowOptions":
        """Ready to meet one logit of each row, or classes that come last."""
        return self.map_rows(lambda numbers: numbers[..., None] if numbers.ndim < logits.ndim else numbers)


class Window(NamedTuple):
    """Where a tile lies among a linear head's classes. Labels stay those of the whole head.

    Attributes:
        is_first: Whether no other tile of these rows has come before it.
        label_logits: One for each row, which the kernels read in the place of the tile's own.
        rounded_logits: The tile as its matmul gave it, if torch has put the labels' logits into a copy.
    """

    first_class: int = 0
    is_first: bool = True
    label_logits: Tensor | None = None
    rounded_logits: Tensor | None = None


class Batch(NamedTuple):
    """`options` are the loss's own. `teacher_logits` have the logits' shape, and get no gradient.

    Without a `target`, every row counts.

    Without a `divisor`, the mean counts one: the summed weights of the labels. If the loss has an unweighted term
    beside class weights, that term has a mean of its own, over the rows that count, and `divisor` then holds both.
    """

    logits: Tensor
    target: Tensor | None
    weight: Tensor | None
    divisor: Number | None
    common: ParsedRowOptions
    options: Any
    teacher_logits: Tensor | None = None
    window: Window | None = None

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
        window = self.window
        if window is not None and window.rounded_logits is not None:
            window = window._replace(rounded_logits=window.rounded_logits[rows])
        return self._replace(
            logits=self.logits[rows],
            target=None if self.target is None else self.target[rows],
            common=self.common.part(rows),
            teacher_logits=None if self.teacher_logits is None else self.teacher_logits[rows],
            window=window,
        )


def parse_row_options(row_options: RowOptions, input: Tensor, dim: int) -> tuple[Number | None, ParsedRowOptions]:
    """The divisor, and the other options."""
    logit_scale = arguments.finite_number("logit_scale", row_options.logit_scale)
    softcap = None if row_options.softcap is None else arguments.finite_number("softcap", row_options.softcap)
    if softcap is not None and not arguments.holds(softcap > 0):
        raise ValueError(f"softcap must be positive, or None; got {softcap}")
    ignore_index = labels.parse_ignore_index(row_options.ignore_index)
    reduction = parse_reduction(row_options.reduction)
    numbers = arguments.as_number(logit_scale, input), arguments.as_number(softcap, input)
    common = ParsedRowOptions(dim, ignore_index, reduction, *numbers, uses_kernels(input))
    return parse_normalizer(row_options.normalizer, reduction, input), common


def balanced(weight: Tensor, divisors: Tensor) -> tuple[Tensor, Tensor]:
    """Two means as one: class weights that average 1 over the rows that count, and the number of those rows."""
    summed, rows = divisors.unbind()
    return weight.to(divisors.dtype) * (rows / torch.where(summed == 0, math.inf, summed)), rows
