"""What the schedules ask of a formula, and how a loss on rows answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tkernels.frames.linear_head.plan import length
from tkernels.frames.linear_head.state import Terms
from tkernels.frames.rows import sharding
from tkernels.frames.rows.batch import Batch, Window
from tkernels.frames.rows.frame import RowLoss
from tkernels.frames.rows.passes import Passes
from tkernels.host.arguments import wide

# For each value that can have a gradient, a number a token. None is for one that goes unused.
Upstreams = Sequence[Tensor | None]


class Tile(NamedTuple):
    """The logits of some tokens in some classes, and any second matrix there. They last until the next is built.

    If the labels' own logits have been put into `logits`, `rounded` has those that the product gave.
    """

    rows: slice
    classes: slice
    logits: Tensor
    other: Tensor | None
    window: Window
    rounded: Tensor | None = None

    def of(self, batch: Batch) -> Batch:
        target = None if batch.target is None else batch.target[self.rows]
        weight = None if batch.weight is None else batch.weight[self.classes]
        return batch._replace(logits=self.logits, target=target, weight=weight, other=self.other, window=self.window)

    def is_whole(self, batch: Batch) -> bool:
        return length(self.classes) == batch.classes and batch.common.group is None


class Scorer(ABC):
    """Finds one call's `values` for each token, from its tiles. Its batch is unreduced, and its logits go unread.

    Attributes:
        saved: All that `write_grads` needs of the forward. The backward hands it to a new scorer.
        sweeps: How often it must see all the tiles, or 0 if each must be whole rows.
        terms: If its first value is a cross entropy, that one's terms. The early schedule then finds it.
        has_more: Whether it has other values than the first, and so must read the early schedule's tiles too.
    """

    values: list[Tensor]
    saved: list[Tensor]
    sweeps: int
    terms: Terms | None = None
    has_more: bool = False

    @abstractmethod
    def read(self, tile: Tile, sweep: int = 0) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """After the last tile."""

    @abstractmethod
    def write_grads(self, tile: Tile, upstreams: Upstreams, grads: Tensor) -> None:
        """`grads` may be the tile's logits."""

    def read_with_grads(self, tile: Tile, upstream: Tensor, grads: Tensor) -> None:
        """For whole rows, and the first value alone."""
        self.read(tile)
        self.write_grads(tile, [upstream], grads)

    @abstractmethod
    def expression(self, batch: Batch, upstreams: Upstreams) -> list[Tensor]:
        """The values that have an upstream gradient, from all the logits, in differentiable torch."""


class LossScorer(Scorer):
    """`in_tiles` are passes that find the same loss and saved numbers as the loss's own."""

    def __init__(self, loss: RowLoss, batch: Batch, saves: bool, terms: Terms | None, in_tiles: Passes | None) -> None:
        self._loss, self._batch, self._passes = loss, batch, loss.passes(batch.common)
        self._in_tiles, self._stats = in_tiles or self._passes, list[Tensor]()
        losses = batch.logits.new_empty(batch.rows, dtype=wide(batch.logits.dtype))
        self.values, self.sweeps, self.terms = [losses], self._in_tiles.sweeps, terms
        self.saved = [losses.new_empty((*batch.rows, self._passes.saved_count))] if saves else []

    def read(self, tile: Tile, sweep: int = 0) -> None:
        if tile.is_whole(self._batch):
            saved = self.saved[0][tile.rows] if self.saved else None
            return self._passes.forward(tile.of(self._batch), self.values[0][tile.rows], saved, None)
        self._stats = self._stats or self._in_tiles.empty_stats(self._batch)
        self._in_tiles.add_stats(tile.of(self._batch), [stats[:, :, tile.rows] for stats in self._stats[: sweep + 1]])

    def finish(self) -> None:
        if self._stats:
            group = self._batch.common.group
            stats = self._stats if group is None else [sharding.gather(stats, group) for stats in self._stats]
            self._in_tiles.merge(self._batch, stats, self.values[0], self.saved[0] if self.saved else None, None)

    def write_grads(self, tile: Tile, upstreams: Upstreams, grads: Tensor) -> None:
        assert upstreams[0] is not None
        self._passes.backward(tile.of(self._batch), self.saved[0][tile.rows], upstreams[0][tile.rows], 1.0, grads)

    def read_with_grads(self, tile: Tile, upstream: Tensor, grads: Tensor) -> None:
        self._passes.fused(tile.of(self._batch), self.values[0][tile.rows], None, upstream[tile.rows], 1.0, grads)

    def expression(self, batch: Batch, upstreams: Upstreams) -> list[Tensor]:
        return [self._loss.expression(batch)]
