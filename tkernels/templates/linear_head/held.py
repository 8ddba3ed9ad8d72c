"""What a forward leaves for its backward, which overwrites it and hands it out as the gradients.

A graph could only do that to a copy. So the buffers stay here, as a cache under a ticket: a tiny tensor that autograd
saves in their place. They go when the ticket does, as when checkpointing drops it. A backward that finds none, such as
a second one, runs the forward again. To autograd and to torch.compile, both passes are then pure functions.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tkernels.templates.linear_head.layer import LayerGrads
from tkernels.templates.linear_head.state import State
from tkernels.templates.linear_head.sums import HeadSums
from tkernels.templates.rows.operators import RowStats


@dataclass(eq=False)
class Held:
    """Never an input or an output: a graph may reuse the first's memory, and the second would keep its ticket alive.

    Attributes:
        saved: The first scorer's.
        input_factors: Those of `InputSums`.
        stored: How many classes grad_in_forward need not build again.
        stores: Its kept tiles, each with its classes and its shifts.
        rooms: Those of the recompute schedule, if it keeps its logits.
    """

    grads: LayerGrads
    saved: RowStats
    state: State | None = None
    input_factors: Tensor | None = None
    head_sums: HeadSums | None = None
    stored: int = 0
    stores: list[tuple[slice, Tensor, Tensor]] = field(default_factory=list)
    rooms: dict[str, Tensor] | None = None

    def without_head(self) -> "Held | None":
        """grad_in_forward can build all of the head's gradient in its backward. Any other must start again."""
        if not self.stored:
            return None
        return Held(LayerGrads(self.grads.input), self.saved, self.state, self.input_factors)


@dataclass(eq=False)
class _Entry:
    held: Held | None
    gave_way: bool = False


_entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()
# By a head's storage, the one call that holds a large gradient of it.
_holders: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()


def leave(ticket: Tensor, held: Held, holds: Tensor | None) -> None:
    """`holds` is the head, if a large gradient of it is among the buffers."""
    _entries[ticket.untyped_storage()] = entry = _Entry(held)
    if holds is not None:
        _holders[id(holds.untyped_storage())] = entry


def make_way(weight: Tensor) -> None:
    """Free the gradient that an earlier call holds of this head, before another is made."""
    entry = _holders.pop(id(weight.untyped_storage()), None)
    if entry is not None and entry.held is not None:
        entry.held = entry.held.without_head()
        entry.gave_way = True


def take(ticket: Tensor) -> tuple[Held | None, bool]:
    """Also whether the call gave way. A second backward must then do so too, to give the first one's bits."""
    entry = _entries.get(ticket.untyped_storage(), _Entry(None))
    held = entry.held
    entry.held = None
    return held, entry.gave_way
