"""A token's statistics from those of each rank's classes, which are a distribution of their own.

The whole is their mixture, with a share w of the probability on each rank. So a label's log-probability gains log w,
and the entropy is the sum of w * (entropy - log w). No term cancels, and autograd carries the gradients back.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.frames.linear_head import Limits
from tkernels.frames.linear_head.layer import Layer
from tkernels.frames.rows.batch import Common
from tkernels.frames.rows.sharding import IGNORED, ShardInfo
from tkernels.host.arguments import wide
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.token_stats import head
from tkernels.ops.token_stats.options import Options, options_for


def own_stats(
    layer: Layer, labels: Tensor, common: Common, names: Sequence[str], is_wide: bool, limits: Limits
) -> dict[str, Tensor]:
    """Each is [..., any] in float64, which holds any class exactly. `owns` marks the labels that are this rank's."""
    classes, tokens = layer.weight.shape[0], layer.input.shape[:-1]
    options = options_for([*names, "log_prob", "logsumexp", "row_max"])
    fields = [name for name, want in zip(Options._fields[:-1], options, strict=False) if want]
    if classes:
        # Another rank's label still makes its token count.
        own, common = torch.where(labels == classes, 0, labels), Common(1, IGNORED, *common[2:])
        found = dict(zip(fields, head.stats_of(layer, own, common, options, is_wide, limits), strict=True))
    else:
        # The backward has a collective, so even this rank's nothing must depend on the layer.
        zero = layer.input[..., :0].sum(-1) + sum(x.sum() for x in (layer.weight, layer.bias) if x is not None)
        lowest = torch.finfo(wide(zero.dtype)).min
        found = dict.fromkeys(fields, zero) | {"row_max": zero.double() + lowest, "log_prob": torch.zeros_like(labels)}
    found["owns"] = (labels != IGNORED) & (labels != classes)
    return {name: x.double() if x.ndim > len(tokens) else x.double()[..., None] for name, x in found.items()}


def merged(parts: dict[str, Tensor], info: ShardInfo, names: Sequence[str], dtype: torch.dtype) -> list[Tensor]:
    """`parts` have a last axis of ranks, and their argmax counts from class 0."""
    row_max = parts["row_max"].detach()
    top = row_max.amax(-1, keepdim=True)
    # A row of only -inf on every rank gives NaN.
    log_masses = (row_max - torch.where(top > torch.finfo(dtype).min, top, math.nan)) + parts["logsumexp"]
    labels = info.labels if info.labels.ndim == row_max.ndim - 1 else info.labels[..., None]
    wanted = (labels != IGNORED).any(-1)
    log_masses = torch.where(wanted[..., None, None], log_masses, 0.0)
    log_w = log_softmax(log_masses)

    def value(name: str) -> Tensor:
        part = parts[name]
        if name == "entropy":
            return (log_w.exp() * (part - log_w.clamp(min=-1e4))).sum(-1)
        if name == "logsumexp":
            return top[..., 0] + log_masses.logsumexp(-1)
        if name == "argmax":
            lowest = torch.where(row_max == top, part, math.inf).amin(-1)
            return torch.where(log_w.isnan().any(-1), -1, lowest).long()
        if name == "mean_logit":
            return ((part * info.classes).sum(-1) / info.classes.sum()).detach()
        return (part + 2 * log_w).logsumexp(-1).detach()

    log_prob = torch.where(parts["owns"] > 0, parts["log_prob"] + log_w, 0.0).sum(-1).reshape(info.labels.shape)
    found = [
        log_prob if name == "log_prob" else torch.where(wanted, value(name)[..., 0], -(name == "argmax"))
        for name in names
    ]
    return [x.to(dtype) if x.is_floating_point() else x for x in found]
