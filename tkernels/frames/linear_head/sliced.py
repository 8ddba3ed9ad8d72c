"""All the tokens against one slice of the classes at a time. Each part of the head's gradient is written once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tkernels.frames.linear_head import planner
from tkernels.frames.linear_head.planner import Plan, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_sums, settle
from tkernels.frames.rows.batch import Batch
from tkernels.frames.rows.passes import Passes
from tkernels.host.labels import classify


def forward(passes: Passes, layer: Layer, batch: Batch, plan: Plan, losses: Tensor, saved: Tensor) -> None:
    stats = torch.cat([passes.partial_stats(part) for _, part in _slices(layer, batch, plan)])
    unread = layer.input.new_empty(()).expand(len(losses), len(layer.weight))
    passes.merge(batch._replace(logits=unread), stats, losses, saved, None)


def backward(
    passes: Passes, layer: Layer, batch: Batch, plan: Plan, saved: Tensor, upstream: Tensor, grads: Gradients
) -> None:
    sums = empty_sums(layer, Wanted(*[grad is not None for grad in grads]), True, False, None, unless=grads)
    input, ignored = layer.input, ignored_rows(batch.target, batch.common.ignore_index)
    if grads.weight is not None and ignored is not None:
        # The input's gradient has room for this copy, until its accumulator is rounded into it.
        room = torch.empty_like(input) if grads.input is None or grads.input is sums.input else grads.input
        input = room.copy_(input).masked_fill_(ignored, 0)
    for classes, part in _slices(layer, batch, plan):
        passes.backward(part, saved, upstream, 1.0, part.logits)
        into = Gradients(sums.input, *[None if total is None else total[classes] for total in sums[1:]])
        sliced = Layer(input, layer.weight[classes], None)
        sliced.pull_back(part.logits, slice(0, None), into, None, adds_to_input=classes.start > 0)
    settle(sums, grads, None, None, None)


def _slices(layer: Layer, batch: Batch, plan: Plan) -> Iterator[tuple[slice, Batch]]:
    """Each slice's labels count from its first class. Its logits last until the next slice's are made."""
    sizes, common = layer.sizes, batch.common
    counts, bad = classify(batch.target, sizes.classes, common.ignore_index)
    labels = torch.where(counts, batch.target.long(), torch.where(bad, sizes.classes, -1))
    slices = planner.slices(sizes, plan)
    workspace = layer.sliced(slices[0]).empty_logits(sizes.tokens)
    shifted = labels - torch.arange(0, sizes.classes, slices[0].stop, device=labels.device)[:, None]
    for classes, own_labels in zip(slices, shifted, strict=True):
        logits = layer.sliced(classes).logits(slice(None), workspace[:, : classes.stop - classes.start])
        weight = None if batch.weight is None else batch.weight[classes]
        own = common._replace(ignore_index=-1 - classes.start)
        yield classes, batch._replace(logits=logits, target=own_labels, weight=weight, common=own)
