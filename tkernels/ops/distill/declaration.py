import dataclasses

from torch import Tensor

from tkernels.launcher.layout import Number
from tkernels.ops.distill import kl_loss_fn, loss_fn, reference
from tkernels.ops.distill.reference import DistillOptions
from tkernels.ops.token_stats.operators import beside_a_loss
from tkernels.templates.linear_head import LinearHead
from tkernels.templates.rows import RowLoss, RowSpec

# A reverse KL's gradient is up to a quarter of a log-ratio, and so has no bound that would leave float16 any digits.
# Past twice this, the gradient is infinite.
MAX_REVERSE_GRAD = 256

_SPEC = RowSpec(
    "distill_loss", DistillOptions, loss_fn.LOSS_FN, saved=8, register_pressure=lambda *_: "high", takes_tiles=True
)
DISTILL = RowLoss(_SPEC, reference.terms)
KL_IN_TILES = dataclasses.replace(_SPEC, name="distill_kl", loss_fn=kl_loss_fn.LOSS_FN)


def _grad_bound(one: Tensor, largest_z: Number, options: DistillOptions) -> Tensor:
    return one + options.inverse_temperature * (MAX_REVERSE_GRAD if options.divergence == "reverse_kl" else 1)


HEAD = LinearHead(
    DISTILL,
    _grad_bound,
    beside=lambda batch, names: beside_a_loss(batch, names, batch.options.inverse_temperature),
    in_tiles=lambda options: KL_IN_TILES if options.divergence in ("kl", "reverse_kl") else None,
)
