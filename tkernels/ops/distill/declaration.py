from torch import Tensor

from tkernels.frames.linear_head import LinearHead
from tkernels.frames.rows import RowFormula, RowLoss
from tkernels.launcher.layout import Number
from tkernels.ops.distill import reference
from tkernels.ops.distill.options import Options
from tkernels.ops.token_stats.head import beside_a_loss

# A reverse KL's slope is up to a quarter of a log-ratio, and so has no bound that would leave float16 any digits.
# Past twice this, the gradient is infinite.
MOST_REVERSE_SLOPE = 256

DISTILL = RowLoss(
    "distill_loss",
    Options,
    reference.terms,
    "tkernels.ops.distill.formula",
    saved=8,
    before="tkernels.ops.distill.normalisers",
    takes_tiles=True,
    is_heavy=lambda options, dtype: True,
)
KL_IN_TILES = RowFormula(
    "distill_kl",
    Options,
    reference.terms,
    "tkernels.ops.distill.kl_formula",
    saved=8,
    is_heavy=DISTILL.is_heavy,
    takes_tiles=True,
)


def _slope_bound(one: Tensor, largest_z: Number, options: Options) -> Tensor:
    return one + options.inverse_temperature * (MOST_REVERSE_SLOPE if options.divergence == "reverse_kl" else 1)


HEAD = LinearHead(
    DISTILL,
    _slope_bound,
    beside=lambda batch, names: beside_a_loss(batch, names, batch.options.inverse_temperature),
    in_tiles=lambda options: KL_IN_TILES if options.divergence in ("kl", "reverse_kl") else None,
)
