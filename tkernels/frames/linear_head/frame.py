"""A loss on rows, taken from the hidden states of a linear head."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.linear_head.call import Setup
from tkernels.frames.linear_head.layer import NO_OTHER, Layer, Other, parse_layer, require_classes, require_labels
from tkernels.frames.linear_head.operators import HeadOperators, Limits, Outcome
from tkernels.frames.linear_head.scaling import SlopeBound
from tkernels.frames.linear_head.scorer import LossScorer, Scorer
from tkernels.frames.linear_head.state import Terms
from tkernels.frames.rows.batch import Batch, Common, Settings, balanced, parse_settings
from tkernels.frames.rows.declaration import RowFormula
from tkernels.frames.rows.frame import OptionsFor, RowLoss
from tkernels.host import arguments, labels
from tkernels.host.operator import Operator, Outputs
from tkernels.host.reduction import parse_normalizer


class LinearHead:
    """row_loss(input @ linear_weight.T + linear_bias, target).

    Args:
        slope_bound: Takes the largest class weight, the largest |z| and the options, and bounds a slope in z.
            float16 needs it to store slopes as large as they can be.
        terms: Gives those of a batch whose loss is a cross entropy that the early schedule can find.
        beside: Takes the batch and some names, and makes what finds those values.
        in_tiles: For some options, another formula for the same loss, which takes fewer sweeps over a row in tiles.
    """

    def __init__(
        self,
        row_loss: RowLoss,
        slope_bound: SlopeBound,
        terms: Callable[[Batch], Terms | None] = lambda batch: None,
        beside: Callable[[Batch, Sequence[str]], Scorer] | None = None,
        in_tiles: Callable[[Any], RowFormula | None] = lambda options: None,
    ) -> None:
        self.row_loss, self._terms, self._beside, self._in_tiles = row_loss, terms, beside, in_tiles
        name, options = f"linear_{row_loss.name}", row_loss.options
        self.operators = HeadOperators(name, options, self._scorers, slope_bound)
        self._divisors = Operator(self._count, f"{name}_divisors", options=options)

    def __call__(
        self,
        layer: tuple[Tensor, Tensor, Tensor | None],
        target: Tensor,
        weight: Tensor | None,
        settings: Settings,
        options: OptionsFor,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
    ) -> Tensor:
        """`layer` is the input, the head's weight and its bias."""
        limits = Limits(memory_budget, skip_ignored)
        return self.with_values(parse_layer(*layer), target, weight, settings, options, limits)[0]

    def with_values(
        self,
        layer: Layer,
        target: Tensor | None,
        weight: Tensor | None,
        settings: Settings,
        options: OptionsFor,
        limits: Limits,
        other: Other = NO_OTHER,
        names: Sequence[str] = (),
    ) -> list[Tensor]:
        """The loss, and then the values beside it that are named. Only a loss with an `other` may have no target."""
        if target is not None or other.input is None:
            require_labels(layer, target, weight)
        require_classes(layer)
        input, classes = layer.input, layer.weight.shape[0]
        divisor, common = parse_settings(settings, input, 1)
        own = self.row_loss.fields.traceable(options(classes), input)
        if target is not None:
            target = labels.checked_labels(target, classes, common.ignore_index)
        if divisor is None and target is None:
            divisor = parse_normalizer(math.prod(input.shape[:-1]), "mean", input)
        elif divisor is None:
            (divisor,) = self._divisors(target, weight, classes, arguments.wide(input.dtype), common, own)
            if weight is not None and divisor.ndim:
                weight, divisor = balanced(weight, divisor)
        # Rounded logits would drown a small difference from the second matrix.
        outcome = Outcome(wide=other.input is not None, names=names, heaviest=weight)
        return self.operators(layer, Batch(input, target, weight, divisor, common, own), other, limits, outcome)

    def _scorers(self, batch: Batch, setup: Setup) -> list[Scorer]:
        formula = self._in_tiles(batch.options) if batch.common.kernels else None
        loss = LossScorer(
            self.row_loss, batch, any(setup.wanted), self._terms(batch), formula.launches if formula else None
        )
        return [loss, self._beside(batch, setup.names.split())] if self._beside and setup.names else [loss]

    def _count(
        self, target: Tensor, weight: Tensor | None, classes: int, dtype: torch.dtype, common: Common, options: Any
    ) -> Outputs:
        counted = target.new_empty(self.row_loss.divisor_shape(weight, options), dtype=dtype)
        yield [counted]
        self.row_loss.passes(common).count(target, weight, classes, common.ignore_index, counted)
