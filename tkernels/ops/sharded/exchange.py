from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tkernels.frames.rows import sharding
from tkernels.frames.rows.batch import Batch, Settings, balanced, parse_settings
from tkernels.frames.rows.frame import OptionsFor
from tkernels.host import arguments
from tkernels.host.values import reject
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY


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
    return sharding.ShardInfo(torch.where(bad, arguments.signed(checked).long(), info.labels), *info[1:])


def exchange_shard_info(
    input: Tensor, target: Tensor, weight: Tensor | None, shard: Shard, settings: Settings, options: OptionsFor
) -> tuple[Batch, sharding.ShardInfo]:
    """The batch has this rank's labels, and its divisor."""
    ranks, (divisor, common) = parse_group(shard.group), parse_settings(settings, input, shard.dim)
    info = local_labels(target, weight, shard, common.ignore_index, ranks.group_name)
    labels, own = info.labels, CROSS_ENTROPY.fields.traceable(options(info.classes.sum()), input)
    if divisor is None:
        divisor = info.counted
        if weight is not None and CROSS_ENTROPY.has_unweighted_term(own):
            divisors = torch.stack([info.counted, (labels >= 0).sum()])
            weight, divisor = balanced(weight, divisors)
            weight, info = (
                weight.to(arguments.wide(input.dtype)),
                info._replace(heaviest=balanced(info.heaviest, divisors)[0]),
            )
    common = common._replace(ignore_index=sharding.IGNORED, group=ranks.group_name)
    return Batch(input, labels, weight, divisor, common, own), info
