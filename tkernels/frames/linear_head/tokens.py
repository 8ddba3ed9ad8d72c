"""The tokens of any shape as one axis, less those that `skip_ignored` leaves out, and the way back."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments


class Tokens(NamedTuple):
    shape: tuple[int, ...]
    used: Tensor | None = None

    def flat(self, tensor: Tensor) -> Tensor:
        """This may copy. The schedules read hidden states as a `Span` instead."""
        rows = tensor.reshape(math.prod(self.shape), *tensor.shape[len(self.shape) :])
        # Unsigned labels cannot be indexed.
        return rows if self.used is None else (rows if rows.is_floating_point() else rows.long())[self.used]

    def restored(self, values: Tensor) -> Tensor:
        """A skipped token gets 0, or -1 where the values are classes."""
        if self.used is not None:
            whole = values.new_full((math.prod(self.shape), *values.shape[1:]), 0 if values.is_floating_point() else -1)
            values = whole.index_copy(0, self.used, values)
        return values.view((*self.shape, *values.shape[1:]))


class Span(NamedTuple):
    """Some rows of a tensor [..., columns], in any layout. With `used`, `rows` is a slice of those."""

    tensor: Tensor
    rows: slice
    used: Tensor | None = None


def whole(matrix: Tensor) -> Span:
    return Span(matrix, slice(0, len(matrix)))


def as_rows(tensor: Tensor, used: Tensor | None = None) -> Tensor | None:
    """A view as a matrix that a product can read in place, if there is one."""
    *leading, columns = tensor.shape
    axes = [(size, stride) for size, stride in zip(leading, tensor.stride(), strict=False) if size > 1]
    merges = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    is_packed = tensor.stride(-1) == 1 and all(stride >= columns for _, stride in axes)
    is_viewed = used is None and ((merges and is_packed) or tensor.numel() == 0)
    return tensor.view(math.prod(leading), columns) if is_viewed else None


def tokens_of(input: Tensor, target: Tensor | None, ignore_index: int | None, skip_ignored: bool) -> Tokens:
    every = Tokens(tuple(input.shape[:-1]))
    skips = arguments.flag("skip_ignored", skip_ignored) and not torch.compiler.is_compiling() and not input.is_meta
    counts = counting(every.flat(target), ignore_index) if skips and target is not None else None
    return every if counts is None else Tokens(every.shape, counts.nonzero()[:, 0])


def counting(target: Tensor | None, ignore_index: int | None) -> Tensor | None:
    """Which tokens count, if any can be ignored. A token may have several labels."""
    if target is None or ignore_index is None:
        return None
    counts = target.long() != ignore_index
    return counts if target.ndim == 1 else counts.any(1)
