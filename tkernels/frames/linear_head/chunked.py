"""A chunk of the tokens against all the classes at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from tkernels.frames.linear_head import planner
from tkernels.frames.linear_head.planner import KEPT, Plan, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_sums, settle
from tkernels.frames.rows.batch import Batch


class Other(NamedTuple):
    """A loss's second matrix: `input` itself, or the logits of a frozen head if there is a `weight`."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def layer(self) -> Layer | None:
        return None if self.input is None or self.weight is None else Layer(self.input, self.weight, self.bias)


NO_OTHER = Other()


def chunks(
    layer: Layer, other: Other, batch: Batch, plan: Plan, slopes: Tensor | None, logits: Tensor | None = None
) -> Iterator[tuple[slice, Batch, Tensor | None]]:
    """Each chunk's tokens, its batch and its room in `slopes`, which last until the next chunk is made.

    The logits go into `logits` if that is given, and else into `slopes` unless they are wider.
    """
    all_rows, second = rows_of(layer, plan), other.layer
    if logits is None:
        logits = layer.empty_logits(all_rows[0].stop, plan.wide) if slopes is None or plan.wide else slopes
    seconds = None if second is None else second.empty_logits(all_rows[0].stop, True)
    batch = batch._replace(other=other.input)
    for rows in all_rows:
        part = batch.part(rows)._replace(logits=layer.logits(rows, logits))
        if second is not None and seconds is not None:
            part = part._replace(other=second.logits(rows, seconds))
        yield rows, part, None if slopes is None else slopes[: len(part.logits)]


def rows_of(layer: Layer, plan: Plan) -> list[slice]:
    tokens = layer.input.shape[0]
    return [slice(0, tokens)] if plan.schedule == KEPT else planner.chunks(tokens, plan.most_rows)


def empty_slopes(layer: Layer, plan: Plan) -> Tensor:
    return layer.empty_logits(rows_of(layer, plan)[0].stop)


def backward(
    layer: Layer,
    other: Other,
    batch: Batch,
    plan: Plan,
    write_slopes: Callable[[slice, Batch, Tensor], None],
    grads: Gradients,
) -> None:
    """Build each chunk's logits again."""
    wanted, common = Wanted(*[grad is not None for grad in grads]), batch.common
    sums = empty_sums(layer, wanted, False, plan.schedule != KEPT, common.group, unless=grads)
    ignored = ignored_rows(batch.target, common.ignore_index) if wanted.weight else None
    for rows, part, slopes in chunks(layer, other, batch, plan, empty_slopes(layer, plan)):
        assert slopes is not None
        write_slopes(rows, part, slopes)
        layer.pull_back(slopes, rows, sums, ignored)
    settle(sums, grads, None, None, common.group)
