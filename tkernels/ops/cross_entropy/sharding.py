"""What ranks exchange when each holds a slice of the classes.

A census, once a call, turns global labels into this rank's own: from 0 for one of its classes, its class count for
a class of another rank, IGNORED, or BAD. After that, ranks exchange only each row's share of the softmax.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tkernels.ops.cross_entropy.options import Batch
from tkernels.ops.labels import classify

IGNORED, BAD = -1, -2


class Census(NamedTuple):
    """`counted` is the summed weight of the rows that count. The last two have a number for each rank."""

    labels: Tensor
    counted: Tensor
    classes: Tensor
    heaviest: Tensor


def take_census(
    target: Tensor, weight: Tensor | None, class_offset: int, classes: int, ignore_index: int | None, group: str
) -> Census:
    """A label is good if exactly one rank owns it, which every rank learns alike."""
    label = target.long()
    wanted = torch.logical_or(*classify(label, 0, ignore_index))
    owned = wanted & (label >= class_offset) & (label < class_offset + classes)
    local = torch.where(owned, label - class_offset, classes)
    weights = label.new_ones(classes) if weight is None else weight
    weights = torch.nn.functional.pad(weights.double(), (0, 1))
    mine = torch.stack([weights.take(local).sum(), weights.new_full((), classes), weights.abs().amax()])
    owners, by_rank = _tally(owned.double(), mine, group)
    labels = torch.where(wanted, torch.where(owners == 1, local, BAD), IGNORED)
    return Census(labels, by_rank[:, 0].sum(), by_rank[:, 1], by_rank[:, 2])


def good_labels(batch: Batch) -> int:
    """How many values a label that counts can have."""
    return batch.classes + (batch.options.group is not None)


def gather(shares: Tensor, group: str) -> Tensor:
    """Every rank's shares, in the order of the ranks, so that all add them up to the same bits."""
    gathered = shares.new_empty((_named(group).size() * len(shares), *shares.shape[1:]))
    dist.all_gather_into_tensor(gathered, shares, _named(group))
    return gathered


def add_up(tensor: Tensor, group: str) -> None:
    dist.all_reduce(tensor, group=_named(group))


@torch.library.custom_op("tkernels::tally", mutates_args=())
def _tally(votes: Tensor, mine: Tensor, group: str) -> tuple[Tensor, Tensor]:
    """The sum of the ranks' `votes`, and a table of their `mine`, from one collective."""
    ranks, count = _named(group), votes.numel()
    both = torch.nn.functional.pad(votes.flatten(), (0, ranks.size() * len(mine)))
    table = both[count:].view(ranks.size(), len(mine))
    table[ranks.rank()] = mine
    add_up(both, group)
    return both[:count].view(votes.shape).clone(), table.clone()


_tally.register_fake(
    lambda votes, mine, group: (votes.new_empty(votes.shape), mine.new_empty((_named(group).size(), *mine.shape)))
)


def _named(group: str) -> "dist.ProcessGroup":
    """A registered op cannot take a group, so takes its name, as torch's own functional collectives do."""
    return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
