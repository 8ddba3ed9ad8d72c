from torch import Tensor

from tkernels.frames.linear_head import LinearHead
from tkernels.frames.rows import RowLoss
from tkernels.launcher.layout import Number
from tkernels.ops.distill import reference
from tkernels.ops.distill.options import Options
from tkernels.ops.token_stats.passes import beside_a_loss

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
    is_heavy=lambda options, dtype: True,
)


def _slope_bound(one: Tensor, largest_z: Number, options: Options) -> Tensor:
    return one + options.inverse_temperature * (MOST_REVERSE_SLOPE if options.divergence == "reverse_kl" else 1)


HEAD = LinearHead(
    DISTILL, _slope_bound, reader=lambda batch, names: beside_a_loss(batch, names, batch.options.inverse_temperature)
)
