"""What ranks exchange when each holds a slice of the classes.

One exchange, once a call, turns global labels into this rank's own: from 0 for one of its classes, its class count for
a class of another rank, IGNORED, or BAD. After that, ranks exchange only each row's partial stats.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tkernels import _torch
from tkernels.host.arguments import acc_dtype, signed
from tkernels.host.labels import classify

IGNORED, BAD = -1, -2
ADDED_AT_ONCE = 2**24


class ShardInfo(NamedTuple):
    """`counted` is the summed weight of the rows that count. The last two have a number for each rank."""

    labels: Tensor
    counted: Tensor
    classes: Tensor
    max_class_weight: Tensor


def gather_shard_info(
    target: Tensor, weight: Tensor | None, class_offset: int, classes: int, ignore_index: int | None, group: str
) -> ShardInfo:
    """A label is good if some rank owns it and no two ranks' classes overlap, which every rank learns alike."""
    label = signed(target).long()
    wanted = torch.logical_or(*classify(label, 0, ignore_index))
    local = torch.where(
        wanted & (label >= class_offset) & (label < class_offset + classes), label - class_offset, classes
    )
    weights = torch.nn.functional.pad((label.new_ones(classes) if weight is None else weight).double(), (0, 1))
    bounds = weights.new_full((), class_offset), weights.new_full((), class_offset + classes)
    mine = torch.stack([*bounds, weights.take(local).sum(), weights.abs().amax()])
    starts, ends, counted, max_class_weight = _gather_in_graph(mine[None], group).unbind(1)

    shared = torch.minimum(ends, ends[:, None]) > torch.maximum(starts, starts[:, None])
    good = ((label[..., None] >= starts) & (label[..., None] < ends)).any(-1) & ~shared.triu(1).any()
    labels = torch.where(wanted, torch.where(good, local, BAD), IGNORED)
    return ShardInfo(labels, counted.sum(), ends - starts, max_class_weight)


def gather(parts: Tensor, group: str) -> Tensor:
    """Every rank's parts, in the order of the ranks, so that all add them up to the same bits."""
    gathered = parts.new_empty((_torch.process_group(group).size() * len(parts), *parts.shape[1:]))
    dist.all_gather_into_tensor(gathered, parts, _torch.process_group(group))
    return gathered


def added_up(tensor: Tensor, group: str) -> Tensor:
    """It may overwrite `tensor`. A collective sees only memory, which must be in one order on every rank."""
    total = tensor.contiguous()
    dist.all_reduce(total, group=_torch.process_group(group))
    return total


_gather_in_graph = torch.library.custom_op("tkernels::gather", gather, mutates_args=())
_gather_in_graph.register_fake(
    lambda parts, group: parts.new_empty((_torch.process_group(group).size() * parts.shape[0], *parts.shape[1:]))
)


@torch.library.custom_op("tkernels::added_up", mutates_args=())
def _added_up_in_graph(tensor: Tensor, group: str) -> Tensor:
    """A block at a time, so that the float32 copy stays small."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    for block in total.view(-1).split(ADDED_AT_ONCE):
        block.copy_(added_up(block.to(acc_dtype(block.dtype)), group))
    return total


_added_up_in_graph.register_fake(lambda tensor, group: tensor.new_empty(tensor.shape))


class Replicated(torch.autograd.Function):
    """A tensor that every rank has, and whose gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _added_up_in_graph(grad, ctx.group), None


def gather_with_gradient(mine: Tensor, group: str, rank: int) -> Tensor:
    """[..., ranks]. Every rank goes on alike, so each has the whole `grad_output` of its own part."""
    gathered = _gather_in_graph(mine.detach().contiguous()[None], group).movedim(0, -1)
    return torch.where(torch.arange(gathered.shape[-1], device=mine.device) == rank, mine[..., None], gathered)
