"""What grad_in_forward knows of each token.

With z the scaled and capped logits, a tile's *powers* are exp(z - shift), and 0 at the label. The shift starts at the
label's logit, and rises only if a power would overflow. The gradient of a token's loss in its raw logits is then

    of_powers * powers * dz - of_all        and at its label        at_label - of_all

where dz is the cap's gradient. The label's term comes from the sum of the others, so a confident token's never cancels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import Number
from tkernels.templates.linear_head.plan import round_up

# The column of a token that has its label on another rank, and of one that does not count.
ELSEWHERE, IGNORED = -1, -2


class Terms(NamedTuple):
    """A token's loss is weight * on_target * -log p[label] - spread * sum(log p) + z_loss * logsumexp^2.

    With a `spread` there are no class weights and no cap, and the target adds up to 1.
    """

    z_loss: Number | None = None
    on_target: Number = 1.0
    spread: Number | None = None

    def defers(self, dtype: torch.dtype) -> bool:
        """Whether stored powers can meet the states as they are, with their token's factor in the states."""
        return self.z_loss is None and self.spread is None and dtype != torch.float16


class State(NamedTuple):
    """One number a token in each. The other schedules have only `logit`.

    Attributes:
        logit: The label's, raw, from a dot product that is never rounded to 16 bits.
        logit_sum: Of all raw logits, for a `spread`.
        others: The sum of the powers.
        label_power, of_states: If the terms defer, what stands at the label among the powers, and the factor that
            stored powers then lack. Otherwise the second is 1, or 0 for an ignored token.
    """

    logit: Any
    weight: Any = None
    logit_sum: Any = None
    shift: Any = None
    others: Any = None
    of_powers: Any = None
    at_label: Any = None
    of_all: Any = None
    label_power: Any = None
    of_states: Any = None
    column: Any = None
    end: None = None

    def part(self, rows: slice) -> "State":
        return State._make([None if field is None else field[rows] for field in self])


def empty_state(like: Tensor, tokens: int, dtype: torch.dtype) -> State:
    numbers = like.new_empty((len(State._fields) - 2, round_up(tokens, 16)), dtype=acc_dtype(dtype))[:, :tokens]
    return State._make([*numbers, like.new_empty(tokens, dtype=torch.int64), None])


class Range(NamedTuple):
    """The logarithms of the power that a new shift gives to its logit, and of the largest that may be stored."""

    start: float
    limit: float


def range_of(dtype: torch.dtype) -> Range:
    """float16 has so little that powers start near its top. The other types leave room for the states' factors."""
    return Range(8 * math.log(2), 15 * math.log(2)) if dtype == torch.float16 else Range(0.0, 40 * math.log(2))


class Steps(NamedTuple):
    """The work around the matmuls. `reference.py` says what each does in torch, and the kernels do the same."""

    copy_rows: Callable[..., None]
    start: Callable[..., None]
    powers: Callable[..., None]
    finish: Callable[..., None]
    place_labels: Callable[..., None]
    tile_grads: Callable[..., None]
