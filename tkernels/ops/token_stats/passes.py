"""The declaration, and the passes of either backend."""

from types import ModuleType

import torch
from torch import Tensor

from tkernels.frames.rows import RowFormula
from tkernels.frames.rows.batch import Batch, Common
from tkernels.launcher.layout import Number
from tkernels.ops.token_stats import reference
from tkernels.ops.token_stats.found import Found, empty_found, wanted_values
from tkernels.ops.token_stats.options import Options, options_for, tempered

TOKEN_STATS = RowFormula(
    "token_stats",
    Options,
    reference.values,
    "tkernels.ops.token_stats.formula",
    saved=3,
    is_heavy=lambda options, dtype: dtype == torch.float64 or options.log_sum_squares,
)


def passes(common: Common) -> ModuleType:
    """Each has `forward` and `backward`. Only the kernels can take slices."""
    if not common.kernels:
        return reference
    from tkernels.ops.token_stats import launches

    return launches


class StatsReader:
    """The `linear_head.reader.Reader` of a batch whose own logits go unused."""

    def __init__(self, batch: Batch, saves: bool = False) -> None:
        self._batch, self._stats = batch, list[Tensor]()
        self.found: Found = empty_found(batch, saves)

    @property
    def values(self) -> list[Tensor]:
        return wanted_values(self.found, self._batch.options)

    def read_chunk(self, rows: slice, logits: Tensor) -> None:
        passes(self._batch.common).forward(self._batch.part(rows)._replace(logits=logits), self.found.part(rows))

    def read_slice(self, classes: slice, part: Batch) -> None:
        self._stats.append(passes(self._batch.common).partial_stats(self._batch, self.found, classes, part))

    def merge_slices(self) -> None:
        passes(self._batch.common).merge(self._batch, self.found, torch.cat(self._stats))


def beside_a_loss(batch: Batch, names: str, inverse_temperature: Number = 1.0) -> StatsReader:
    common = tempered(batch.common, inverse_temperature)
    return StatsReader(Batch(batch.logits, batch.target, None, 1.0, common, options_for(names.split())))
