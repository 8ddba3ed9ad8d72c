"""The passes over a batch, which kernels and torch each provide. Each fills tensors that it is given."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch
from tkernels.host.labels import classify, weights_of


class Passes(ABC):
    """`saved` is [*rows, saved_count]: the numbers from which the backward rebuilds a row's gradient.

    `counted` takes the divisor of a batch that has none, or both divisors if it has two elements.
    """

    saved_count = 0
    can_merge = False

    @abstractmethod
    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None: ...

    @abstractmethod
    def backward(self, batch: Batch, saved: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
        """`grad` may be the logits."""

    def fused(
        self, batch: Batch, loss: Tensor, counted: Tensor | None, upstream: Tensor | None, scale: float, grad: Tensor
    ) -> None:
        saved = loss.new_empty((*batch.rows, self.saved_count))
        self.forward(batch, loss, saved, counted)
        self.backward(batch if counted is None else batch._replace(divisor=counted), saved, upstream, scale, grad)

    def partial_stats(self, batch: Batch) -> Tensor:
        """[parts, fields, *rows], by kernels, or by torch if it `can_merge`. A label may be another part's."""
        raise NotImplementedError

    def merge(self, batch: Batch, stats: Tensor, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None:
        """`forward`, from the partial stats of all the classes. It takes only the shape and type of the logits."""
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
