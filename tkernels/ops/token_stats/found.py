"""The tensors that a forward fills."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch
from tkernels.host.arguments import wide
from tkernels.ops.token_stats.options import Options, has_several_labels

# That many values have a gradient, and that many there are.
DIFFERENTIABLE, VALUES = 3, 7
# Those of the log-probabilities, the entropy and the logsumexp. None is for a value that the loss does not use.
Upstreams = Sequence[Tensor | None]


class Found(NamedTuple):
    """The values, and then what the kernels' backward needs. The last two serve several labels a token."""

    log_prob: Tensor | None
    entropy: Tensor | None
    logsumexp: Tensor | None
    argmax: Tensor | None
    mean_logit: Tensor | None
    log_sum_squares: Tensor | None
    row_max: Tensor | None
    saved: Tensor | None
    picked: Tensor | None
    row_labels: Tensor | None

    def part(self, rows: tuple[slice, ...] | slice) -> "Found":
        return Found._make([None if tensor is None else tensor[rows] for tensor in self])

    def as_outputs(self, like: Tensor) -> list[Tensor]:
        """An operator's outputs have fixed places, so one that is absent is an empty tensor."""
        return [like.new_empty(0) if tensor is None else tensor for tensor in self]


def empty_found(batch: Batch, saves: bool) -> Found:
    logits, rows, options = batch.logits, batch.rows, batch.options
    dtype, several = wide(logits.dtype), has_several_labels(batch) and batch.common.kernels
    labels = rows if batch.target is None else batch.target.shape

    def empty(is_wanted: bool, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        return logits.new_empty(shape, dtype=dtype) if is_wanted else None

    return Found._make(
        [
            empty(options.log_prob, labels, dtype),
            *[
                empty(getattr(options, name), rows, torch.int64 if name == "argmax" else dtype)
                for name in Found._fields[1:VALUES]
            ],
            empty(several or (saves and batch.common.kernels), (*rows, 3), dtype),
            empty(several, labels, logits.dtype),
            empty(several, rows, torch.int32),
        ]
    )


def for_backward(saved: Tensor, picked: Tensor, row_labels: Tensor) -> Found:
    return Found._make([*[None] * VALUES, saved.contiguous(), picked.contiguous(), row_labels.contiguous()])


def wanted_values(values: Sequence[Tensor | None], options: Options) -> list[Tensor]:
    return [value for value, want in zip(values[:VALUES], options, strict=False) if want and value is not None]


def used(upstreams: Upstreams, options: Options) -> list[Tensor | None]:
    """A compiled graph also gives the empty tensors a gradient."""
    return [upstream if want else None for upstream, want in zip(upstreams, options, strict=False)]
