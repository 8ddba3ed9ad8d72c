"""What `tkernels.distributed` needs beside the templates: each rank's own labels, and statistics from every rank's.

A rank's classes are a distribution of their own, and the whole is their mixture, with a share w of the probability on
each rank. So a label's log-probability gains log w, and the entropy is the sum of w * (entropy - log w). No term
cancels, and autograd carries the gradients back.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.arguments import acc_dtype
from tkernels.host.values import reject
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.token_stats import operators
from tkernels.ops.token_stats.options import StatsOptions, options_for
from tkernels.templates.linear_head import Limits
from tkernels.templates.linear_head.layer import Layer
from tkernels.templates.rows import sharding
from tkernels.templates.rows.batch import Batch, ParsedRowOptions, RowOptions, balanced, parse_row_options
from tkernels.templates.rows.sharding import IGNORED, ShardInfo
from tkernels.templates.rows.template import OptionsFor


class Shard(NamedTuple):
    class_offset: int
    classes: int
    dim: int
    group: "dist.ProcessGroup | None"


def parse_group(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup":
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("tkernels.distributed needs torch.distributed.init_process_group to have been called")
    ranks = dist.group.WORLD if group is None else group
    if not isinstance(ranks, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank belongs to, or None; got {group!r}")
    return ranks


def local_labels(
    target: Tensor, weight: Tensor | None, shard: Shard, ignore_index: int | None, group: str
) -> sharding.ShardInfo:
    """A bad one stops every rank."""
    offset = arguments.integer("class_offset", shard.class_offset)
    info = sharding.gather_shard_info(target, weight, offset, shard.classes, ignore_index, group)
    rule = f"a label is one of some rank's classes, which must not overlap, or is ignore_index={ignore_index}"
    bad = info.labels == sharding.BAD
    checked = reject(target, bad, "IndexError", "target", rule)
    return info._replace(labels=torch.where(bad, arguments.signed(checked).long(), info.labels))


def exchange_shard_info(
    input: Tensor, target: Tensor, weight: Tensor | None, shard: Shard, row_options: RowOptions, options: OptionsFor
) -> tuple[Batch, sharding.ShardInfo]:
    """The batch has this rank's labels, and its divisor."""
    ranks = parse_group(shard.group)
    divisor, common = parse_row_options(row_options, input, shard.dim)
    info = local_labels(target, weight, shard, common.ignore_index, ranks.group_name)
    labels = info.labels
    own = CROSS_ENTROPY.spec.fields.traceable(options(info.classes.sum()), input)
    if divisor is None:
        divisor = info.counted
        if weight is not None and CROSS_ENTROPY.has_unweighted_term(own):
            divisors = torch.stack([info.counted, (labels >= 0).sum()])
            weight, divisor = balanced(weight, divisors)
            weight = weight.to(arguments.acc_dtype(input.dtype))
            info = info._replace(max_class_weight=balanced(info.max_class_weight, divisors)[0])
    common = common._replace(ignore_index=sharding.IGNORED, group=ranks.group_name)
    return Batch(input, labels, weight, divisor, common, own), info


def own_stats(
    layer: Layer, labels: Tensor, common: ParsedRowOptions, names: Sequence[str], fp32_logits: bool, limits: Limits
) -> dict[str, Tensor]:
    """Each is [..., any] in float64, which holds any class exactly. `owns` marks the labels that are this rank's."""
    classes, tokens = layer.weight.shape[0], layer.input.shape[:-1]
    options = options_for([*names, "log_prob", "logsumexp", "row_max"])
    fields = [name for name, want in zip(StatsOptions._fields[:-1], options, strict=False) if want]
    if classes:
        # Another rank's label still makes its token count.
        own = torch.where(labels == classes, 0, labels)
        common = common._replace(ignore_index=IGNORED)
        found = dict(zip(fields, operators.of_head(layer, own, common, options, fp32_logits, limits), strict=True))
    else:
        # The backward has a collective, so even this rank's nothing must depend on the layer.
        zero = layer.input[..., :0].sum(-1) + sum(x.sum() for x in (layer.weight, layer.bias) if x is not None)
        lowest = torch.finfo(acc_dtype(zero.dtype)).min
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
