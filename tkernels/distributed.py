"""Losses whose classes are split over the ranks of a process group.

Every rank passes the same rows, global labels and options, with its own slice of the classes, and gets the whole
loss. Slices may be uneven. Ranks exchange a few numbers for each row, and never logits.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY
from tkernels.ops.cross_entropy.linear import HEAD
from tkernels.ops.cross_entropy.reference import CrossEntropyOptions, options_for
from tkernels.ops.sharded import Shard, exchange_shard_info, local_labels, merged, own_stats, parse_group
from tkernels.ops.token_stats.api import parse_common
from tkernels.ops.token_stats.options import named, require_target, wanted_names
from tkernels.records import TokenStats
from tkernels.templates.linear_head import Limits
from tkernels.templates.linear_head.layer import NO_TEACHER, parse_layer, parse_logits_dtype, require_labels
from tkernels.templates.linear_head.template import Request
from tkernels.templates.rows import RowOptions, sharding
from tkernels.templates.rows.batch import Batch

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_token_stats"]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    class_offset: int,
    group: "dist.ProcessGroup | None" = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """`tkernels.cross_entropy` over the logits of all ranks. It takes two collectives, and its backward none.

    Args:
        input: This rank's slice of the logits, along `dim`.
        target: Global integer labels. One that no rank owns is a bad label on every rank, as all are if slices overlap.
        class_offset: The label of this rank's first class.
        group: The ranks that share the classes. By default, all.
        weight: This rank's slice of the class weights.
    """
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("target", target, arguments.INTEGERS, input)
    dim = labels.parse_class_axis(input, dim)
    labels.require_label_shape(target, input, dim)
    labels.require_class_weights(weight, input.shape[dim], input)
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = options_for(label_smoothing, z_loss, input, target)
    shard = Shard(class_offset, input.shape[dim], dim, group)
    return CROSS_ENTROPY(exchange_shard_info(input, target, weight, shard, row_options, options)[0], inplace)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    class_offset: int,
    group: "dist.ProcessGroup | None" = None,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """`tkernels.linear_cross_entropy` over the heads of all ranks. Each gets the whole gradient of `input`.

    It takes one collective, and at most two more for each chunk of the tokens.

    Args:
        linear_weight: This rank's rows of the head. `linear_bias` and `weight` are sliced alike.
        target: Global integer labels. One that no rank owns is a bad label on every rank, as all are if slices overlap.
        class_offset: The label of this rank's first class.
        group: The ranks that share the classes. By default, all.
        memory_budget: Bytes for each rank, and the same on all.
    """
    layer = parse_layer(input, linear_weight, linear_bias)
    require_labels(layer, target, weight)
    classes = linear_weight.shape[0]
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = options_for(label_smoothing, z_loss, input, target)
    batch, info = exchange_shard_info(
        input, target, weight, Shard(class_offset, classes, 1, group), row_options, options
    )
    request = Request(
        parse_logits_dtype(logits_dtype, layer.dtype),
        token_weight=token_weight,
        all_class_weights=None if weight is None else info.max_class_weight,
    )
    return HEAD.operators(layer, batch, NO_TEACHER, Limits(memory_budget, skip_ignored), request)[0]


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None = None,
    *,
    class_offset: int,
    group: "dist.ProcessGroup | None" = None,
    linear_bias: Tensor | None = None,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> TokenStats:
    """`tkernels.linear_token_stats` over the heads of all ranks, which must all go on to the same loss.

    Log-probabilities alone take the collectives of `linear_cross_entropy`. With other statistics, the forward takes
    two, and the backward one for each block of `input`'s gradient.

    Args:
        linear_weight: This rank's rows of the head. `linear_bias` is sliced alike.
        target: Global integer labels. One that no rank owns is a bad label on every rank, as all are if slices overlap.
            With None, some rank must own class 0.
        class_offset: The label of this rank's first class.
        group: The ranks that share the classes. By default, all.
        memory_budget: Bytes for each rank, and the same on all.
    """
    layer = parse_layer(input, linear_weight, linear_bias)
    ranks = parse_group(group)
    require_target(target, input, ignore_index)
    common = parse_common(RowOptions(ignore_index, "none", None, logit_scale, softcap), temperature, input, target, 1)
    classes = linear_weight.shape[0]
    fp32_logits = parse_logits_dtype(logits_dtype, layer.dtype)
    names = wanted_names(stats, target, classes)
    ignored = None if target is None else common.ignore_index
    target = input.new_zeros(input.shape[:-1], dtype=torch.long) if target is None else target
    info = local_labels(target, None, Shard(class_offset, classes, 1, group), ignored, ranks.group_name)

    limits = Limits(memory_budget, skip_ignored)
    if names == ("log_prob",) and target.ndim < input.ndim:
        shared = common._replace(ignore_index=sharding.IGNORED, group=ranks.group_name)
        batch = Batch(input, info.labels, None, 1.0, shared, CrossEntropyOptions(None, -1.0, None, False))
        return TokenStats(HEAD.operators(layer, batch, NO_TEACHER, limits, Request(fp32_logits))[0])

    layer = layer._replace(input=sharding.Replicated.apply(layer.input, ranks.group_name))
    own = own_stats(layer, info.labels, common, names, fp32_logits, limits)
    own |= {"argmax": own["argmax"] + class_offset} if "argmax" in own else {}
    everyones = sharding.gather_with_gradient(torch.cat([*own.values()], -1), ranks.group_name, ranks.rank())
    parts = dict(zip(own, everyones.split([x.shape[-1] for x in own.values()], -2), strict=True))
    return named(names, merged(parts, info, names, arguments.acc_dtype(layer.dtype)))
