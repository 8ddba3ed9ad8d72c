"""What the schedules ask of a loss, and how a loss on rows answers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.templates.linear_head.plan import length
from tkernels.templates.linear_head.state import Terms
from tkernels.templates.rows import sharding
from tkernels.templates.rows.backend import Backend
from tkernels.templates.rows.batch import Batch, Window
from tkernels.templates.rows.operators import GradOutputs, RowStats
from tkernels.templates.rows.template import RowLoss


class Tile(NamedTuple):
    """The logits of some tokens in some classes, and any teacher's there. They last until the next is built."""

    rows: slice
    classes: slice
    logits: Tensor
    teacher_logits: Tensor | None
    window: Window

    def of(self, batch: Batch) -> Batch:
        return batch._replace(
            logits=self.logits,
            target=None if batch.target is None else batch.target[self.rows],
            weight=None if batch.weight is None else batch.weight[self.classes],
            common=batch.common.part(self.rows),
            teacher_logits=self.teacher_logits,
            window=self.window,
        )

    def is_whole(self, batch: Batch) -> bool:
        return length(self.classes) == batch.classes and batch.common.group is None


class Scorer(ABC):
    """Finds one call's `values` for each token, from its tiles. Its batch is unreduced, and its logits go unread.

    Attributes:
        saved: All that `write_grads` needs of the forward. The backward hands it to a new scorer.
        passes: How often it must see all the tiles, or 0 if each must be whole rows.
        terms: If its first value is a cross entropy, that one's terms. grad_in_forward then finds it.
        has_more: Whether it has other values than the first, and so must read grad_in_forward's tiles too.
    """

    values: list[Tensor]
    saved: RowStats
    passes: int
    terms: Terms | None = None
    has_more: bool = False

    @abstractmethod
    def read(self, tile: Tile, pass_index: int = 0) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """After the last tile."""

    @abstractmethod
    def write_grads(self, tile: Tile, grad_outputs: GradOutputs, grads: Tensor) -> None:
        """`grads` may be the tile's logits."""

    def read_with_grads(self, tile: Tile, grad_output: Tensor, grads: Tensor) -> None:
        """For whole rows, and the first value alone."""
        self.read(tile)
        self.write_grads(tile, GradOutputs(grad_output), grads)

    @abstractmethod
    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        """The values that have a `grad_output`, from all the logits, in differentiable torch."""


class LossScorer(Scorer):
    """`in_tiles` is a backend that finds the same loss and saved numbers as the loss's own."""

    def __init__(self, loss: RowLoss, batch: Batch, saves: bool, terms: Terms | None, in_tiles: Backend | None) -> None:
        self._loss = loss
        self._batch = batch
        self._backend = loss.backend(batch.common)
        self._in_tiles = in_tiles or self._backend
        self._stats: list[Tensor] = []
        self._losses = batch.logits.new_empty(batch.rows, dtype=acc_dtype(batch.logits.dtype))
        self.values = [self._losses]
        self.saved = RowStats(self._losses.new_empty((*batch.rows, self._backend.saved_count)) if saves else None)
        self.passes = self._in_tiles.passes
        self.terms = terms

    def read(self, tile: Tile, pass_index: int = 0) -> None:
        if tile.is_whole(self._batch):
            saved = None if self.saved.numbers is None else self.saved.numbers[tile.rows]
            return self._backend.forward(tile.of(self._batch), self._losses[tile.rows], saved, None)
        self._stats = self._stats or self._in_tiles.empty_stats(self._batch)
        so_far = [stats[:, :, tile.rows] for stats in self._stats[: pass_index + 1]]
        self._in_tiles.add_stats(tile.of(self._batch), so_far)

    def finish(self) -> None:
        if self._stats:
            group = self._batch.common.group
            stats = self._stats if group is None else [sharding.gather(stats, group) for stats in self._stats]
            self._in_tiles.merge(self._batch, stats, self._losses, self.saved.numbers, None)

    def write_grads(self, tile: Tile, grad_outputs: GradOutputs, grads: Tensor) -> None:
        assert self.saved.numbers is not None
        grad_output = grad_outputs.part(tile.rows).first
        self._backend.backward(tile.of(self._batch), self.saved.numbers[tile.rows], grad_output, 1.0, grads)

    def read_with_grads(self, tile: Tile, grad_output: Tensor, grads: Tensor) -> None:
        self._backend.fused(tile.of(self._batch), self._losses[tile.rows], None, grad_output[tile.rows], 1.0, grads)

    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        return self._loss.expression(batch, grad_outputs)
