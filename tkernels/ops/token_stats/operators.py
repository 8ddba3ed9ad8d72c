"""The statistics of whole logits, and of a linear head's tiles."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tkernels.host.operator import Outputs
from tkernels.launcher.layout import Number
from tkernels.ops.token_stats import reference, triton_backend
from tkernels.ops.token_stats.options import (
    DIFFERENTIABLE,
    VALUES,
    StatsOptions,
    StatsOutputs,
    empty_outputs,
    has_several_labels,
    options_for,
    tempered,
    wanted_values,
)
from tkernels.templates.linear_head.layer import NO_TEACHER, Layer
from tkernels.templates.linear_head.scorer import Scorer, Tile
from tkernels.templates.linear_head.state import Terms
from tkernels.templates.linear_head.template import HeadOperators, Limits, Request
from tkernels.templates.rows.batch import Batch, ParsedRowOptions
from tkernels.templates.rows.operators import GradOutputs, RowOperators, RowStats, may_overwrite, needs_expression


class StatsBackend(Protocol):
    def forward(self, batch: Batch, outputs: StatsOutputs) -> None: ...

    def backward(
        self, batch: Batch, outputs: StatsOutputs, grad_outputs: GradOutputs, tile: Batch, grad: Tensor
    ) -> None:
        """`tile` has some of the classes of `batch`, or all."""


def _backend(batch: Batch) -> StatsBackend:
    return triton_backend if batch.common.kernels else reference


def _differentiable(options: StatsOptions) -> tuple[int, ...]:
    return tuple([index for index in range(DIFFERENTIABLE) if options[index]])


def _with_stats(stats: RowStats) -> StatsOutputs:
    return StatsOutputs(saved=stats.numbers, picked=stats.picked, row_labels=stats.row_labels)


class _OfLogits(RowOperators):
    def _forward(self, batch: Batch, saves: bool) -> Outputs:
        outputs = empty_outputs(batch, saves)
        yield outputs.as_outputs(batch.logits)
        _backend(batch).forward(batch, outputs)

    def _for_backward(self, batch: Batch, outputs: list[Tensor], saves: bool) -> tuple[Batch, RowStats]:
        return batch, RowStats(*outputs[VALUES:])

    def _backward(self, batch: Batch, stats: RowStats, grad_outputs: GradOutputs, grad: Tensor) -> None:
        _backend(batch).backward(batch, _with_stats(stats), grad_outputs, batch, grad)

    def _differentiable(self, batch: Batch) -> Sequence[int]:
        return _differentiable(batch.options)

    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        return reference.differentiable_values(batch, grad_outputs)


class StatsScorer(Scorer):
    """If it `leads`, its values have fixed places, and one that is not wanted is [tokens, 0]."""

    def __init__(self, batch: Batch, saves: bool, leads: bool) -> None:
        options = batch.options
        self._batch = batch
        self._stats: list[Tensor] = []
        self._outputs = empty_outputs(batch, saves)
        self.passes = 1 if batch.common.kernels else 0
        self.saved = RowStats(*self._outputs[VALUES:])
        self.values = wanted_values(self._outputs, options)
        if leads:
            self.values = [batch.logits.new_empty((*batch.rows, 0)) if x is None else x for x in self._outputs[:VALUES]]
        if options.log_prob and not (has_several_labels(batch) or options.row_max):
            self.terms = Terms(on_target=-1.0)
            self.has_more = any(options[1:VALUES])

    def read(self, tile: Tile, pass_index: int = 0) -> None:
        part = tile.of(self._batch)
        outputs = self._outputs.part(tile.rows)
        if tile.is_whole(self._batch):
            _backend(part).forward(part, outputs)
        else:
            self._stats = self._stats or triton_backend.empty_stats(self._batch)
            triton_backend.add_stats(self._batch.part(tile.rows), outputs, part, self._stats[0][:, :, tile.rows])

    def finish(self) -> None:
        if self._stats:
            triton_backend.merge(self._batch, self._outputs, self._stats)

    def write_grads(self, tile: Tile, grad_outputs: GradOutputs, grads: Tensor) -> None:
        batch = self._batch.part(tile.rows)
        saved = _with_stats(self.saved).part(tile.rows)
        _backend(batch).backward(batch, saved, grad_outputs.part(tile.rows), tile.of(self._batch), grads)

    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        return reference.differentiable_values(batch, grad_outputs)


_OF_LOGITS = _OfLogits("token_stats", StatsOptions, DIFFERENTIABLE)
_OF_HEAD = HeadOperators(
    "linear_token_stats",
    StatsOptions,
    scorers=lambda batch, setup: [StatsScorer(batch, any(setup.wanted), leads=True)],
    grad_bound=lambda max_class_weight, largest_z, options: max_class_weight,
    values=DIFFERENTIABLE,
)


def of_logits(
    input: Tensor, target: Tensor | None, common: ParsedRowOptions, options: StatsOptions, inplace: bool
) -> list[Tensor]:
    """The values that are wanted, for arguments that have been checked."""
    batch = Batch(input, target, None, 1.0, common, options)
    inplace = may_overwrite(batch, inplace)
    if needs_expression(batch):
        return wanted_values(reference.values(batch), options)
    saves = input.requires_grad and torch.is_grad_enabled()
    return wanted_values(_OF_LOGITS.values.outputs(batch, saves, inplace), options)


def of_head(
    layer: Layer,
    target: Tensor | None,
    common: ParsedRowOptions,
    options: StatsOptions,
    fp32_logits: bool,
    limits: Limits,
    used_in_loss: Sequence[str] | None = None,
) -> list[Tensor]:
    """The same from hidden states."""
    if used_in_loss is None:
        # A wrong guess costs a frozen head one matmul, and a trained one two.
        is_frozen = not any(x is not None and x.requires_grad for x in (layer.weight, layer.bias))
        expects_one = is_frozen or not (options.entropy or options.logsumexp)
    else:
        expects_one = tuple(used_in_loss) == ("log_prob",)
    has_one_label = target is not None and target.ndim < layer.input.ndim and not options.row_max
    has_one_grad = options.log_prob and has_one_label and expects_one
    request = Request(fp32_logits, has_one_grad, differentiable=_differentiable(options))
    batch = Batch(layer.input, target, None, 1.0, common, options)
    return wanted_values(_OF_HEAD(layer, batch, NO_TEACHER, limits, request), options)


def beside_a_loss(batch: Batch, names: Sequence[str], inverse_temperature: Number = 1.0) -> StatsScorer:
    common = tempered(batch.common, inverse_temperature)
    return StatsScorer(Batch(batch.logits, batch.target, None, 1.0, common, options_for(names)), False, leads=False)
