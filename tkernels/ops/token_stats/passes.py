"""The declaration, and the passes of either backend."""

from types import ModuleType

import torch

from tkernels.frames.rows import RowFormula
from tkernels.frames.rows.batch import Common
from tkernels.ops.token_stats import reference
from tkernels.ops.token_stats.options import Options

TOKEN_STATS = RowFormula(
    "token_stats",
    Options,
    reference.values,
    "tkernels.ops.token_stats.formula",
    saved=3,
    takes_tiles=True,
    is_heavy=lambda options, dtype: dtype == torch.float64 or options.log_sum_squares,
)


def passes(common: Common) -> ModuleType:
    """Each has `forward`, `backward` and `tile_backward`. Only the kernels can take a part of a row."""
    if not common.kernels:
        return reference
    from tkernels.ops.token_stats import launches

    return launches
