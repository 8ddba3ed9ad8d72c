"""What the kernels and torch each do for a loss on rows. Each method fills tensors that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.host.labels import classify, weights_of
from tkernels.templates.rows.batch import Batch


class Backend(ABC):
    """`saved` is [*rows, saved_count]: the numbers from which the backward rebuilds a row's gradient.

    `counted` takes the divisor of a batch that has none, or both divisors if it has two elements.
    """

    saved_count = 0
    # How often `add_stats` must see all of a row's tiles, or 0 if this backend needs whole rows.
    passes = 0

    @abstractmethod
    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None: ...

    @abstractmethod
    def backward(self, batch: Batch, saved: Tensor, grad_output: Tensor | None, scale: float, grad: Tensor) -> None:
        """`grad` may be the logits."""

    def fused(
        self, batch: Batch, loss: Tensor, counted: Tensor | None, grad_output: Tensor | None, scale: float, grad: Tensor
    ) -> None:
        saved = loss.new_empty((*batch.rows, self.saved_count))
        self.forward(batch, loss, saved, counted)
        self.backward(batch if counted is None else batch._replace(divisor=counted), saved, grad_output, scale, grad)

    def empty_stats(self, batch: Batch) -> list[Tensor]:
        """[1, fields, rows, ...] for each pass. It takes only the shape and type of the logits."""
        raise NotImplementedError

    def add_stats(self, tile: Batch, stats: Sequence[Tensor]) -> None:
        """Merge a tile with a window into the last of `stats`. Those before it are of earlier passes."""
        raise NotImplementedError

    def merge(
        self, batch: Batch, stats: Sequence[Tensor], loss: Tensor, saved: Tensor | None, counted: Tensor | None
    ) -> None:
        """`forward`, from the stats of all the classes, in any number of parts. The logits go unread."""
        raise NotImplementedError

    def count(
        self, labels: Tensor | None, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor
    ) -> None:
        assert labels is not None
        counts, _ = classify(labels, classes, ignore_index)
        summed = rows = counts.count_nonzero()
        if weight is not None:
            summed = torch.where(counts, weights_of(labels.long() * counts, weight), 0).sum(dtype=counted.dtype)
        counted.copy_(torch.stack([summed, rows]) if counted.ndim else summed)
