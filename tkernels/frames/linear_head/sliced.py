"""All the tokens against one slice of the classes at a time. Each part of the head's gradient is written once."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tkernels.frames.linear_head import planner
from tkernels.frames.linear_head.planner import Plan, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_sums, settle
from tkernels.frames.rows.batch import Batch
from tkernels.host.labels import classify


def slices(layer: Layer, batch: Batch, plan: Plan) -> Iterator[tuple[slice, Batch]]:
    """Each slice's logits last until the next slice's are made. A token's one label counts from their first class."""
    sizes, common = layer.sizes, batch.common
    all_classes, shifted = planner.slices(sizes, plan), None
    if batch.target is not None and batch.target.ndim == 1:
        counts, bad = classify(batch.target, sizes.classes, common.ignore_index)
        labels = torch.where(counts, batch.target.long(), torch.where(bad, sizes.classes, -1))
        shifted = labels - torch.arange(0, sizes.classes, all_classes[0].stop, device=labels.device)[:, None]
    workspace = layer.sliced(all_classes[0]).empty_logits(sizes.tokens, plan.wide)
    for index, classes in enumerate(all_classes):
        logits = layer.sliced(classes).logits(slice(None), workspace[:, : classes.stop - classes.start])
        part = batch._replace(logits=logits, weight=None if batch.weight is None else batch.weight[classes])
        if shifted is not None:
            part = part._replace(target=shifted[index], common=common._replace(ignore_index=-1 - classes.start))
        yield classes, part


def backward(
    layer: Layer, batch: Batch, plan: Plan, write_slopes: Callable[[slice, Batch, Tensor], None], grads: Gradients
) -> None:
    sums = empty_sums(layer, Wanted(*[grad is not None for grad in grads]), True, False, None, unless=grads)
    input, ignored = layer.input, ignored_rows(batch.target, batch.common.ignore_index)
    if grads.weight is not None and ignored is not None:
        # The input's gradient has room for this copy, until its accumulator is rounded into it.
        room = torch.empty_like(input) if grads.input is None or grads.input is sums.input else grads.input
        input = room.copy_(input).masked_fill_(ignored, 0)
    narrow = layer.sliced(planner.slices(layer.sizes, plan)[0]).empty_logits(len(input)) if plan.wide else None
    for classes, part in slices(layer, batch, plan):
        slopes = part.logits if narrow is None else narrow[:, : part.classes]
        write_slopes(classes, part, slopes)
        into = Gradients(sums.input, *[None if total is None else total[classes] for total in sums[1:]])
        sliced = Layer(input, layer.weight[classes], None)
        sliced.pull_back(slopes, slice(0, None), into, None, adds_to_input=classes.start > 0)
    settle(sums, grads, None, None, None)
