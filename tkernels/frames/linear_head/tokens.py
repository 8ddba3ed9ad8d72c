"""The tokens of any shape as one axis, less those that `skip_ignored` leaves out, and the way back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head.products import ignored_rows
from tkernels.host import arguments


class Tokens(NamedTuple):
    shape: tuple[int, ...]
    used: Tensor | None = None

    def flat(self, tensor: Tensor) -> Tensor:
        rows = tensor.reshape(math.prod(self.shape), *tensor.shape[len(self.shape) :])
        # Unsigned labels cannot be indexed.
        return rows if self.used is None else (rows if rows.is_floating_point() else rows.long())[self.used]

    def restored(self, values: Tensor) -> Tensor:
        """A skipped token gets 0, or -1 where the values are classes."""
        if self.used is not None:
            whole = values.new_full((math.prod(self.shape), *values.shape[1:]), 0 if values.is_floating_point() else -1)
            values = whole.index_copy(0, self.used, values)
        return values.view((*self.shape, *values.shape[1:]))


def tokens_of(input: Tensor, target: Tensor | None, ignore_index: int | None, skip_ignored: bool) -> Tokens:
    every = Tokens(tuple(input.shape[:-1]))
    skips = arguments.flag("skip_ignored", skip_ignored) and not torch.compiler.is_compiling() and not input.is_meta
    ignored = ignored_rows(every.flat(target), ignore_index) if skips and target is not None else None
    return every if ignored is None else Tokens(every.shape, (~ignored).nonzero()[:, 0])
