"""The three schedules. `plan.py` says when each can serve, and `state.py` has the maths of the first."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import places
from tkernels.host.reduction import chained
from tkernels.templates.linear_head.call import Call
from tkernels.templates.linear_head.held import Held
from tkernels.templates.linear_head.layer import LayerGrads, Span, whole
from tkernels.templates.linear_head.plan import (
    GRAD_IN_FORWARD,
    RECOMPUTE,
    WHOLE_ROWS,
    Plan,
    Store,
    Work,
    cover,
    length,
    padded,
    parts,
    rounds,
    store_bytes,
)
from tkernels.templates.linear_head.scorer import Tile
from tkernels.templates.linear_head.state import State, Terms, empty_state
from tkernels.templates.linear_head.sums import HeadSums, InputSums, backward_in_tiles, borrow, scale_input_grad
from tkernels.templates.linear_head.tiles import Tiles
from tkernels.templates.rows import sharding
from tkernels.templates.rows.batch import ParsedRowOptions
from tkernels.templates.rows.operators import GradOutputs, RowStats


class Schedule(NamedTuple):
    forward: Callable[[Call, Work, Plan, LayerGrads], Held]
    backward: Callable[[Call, Work, Plan, Held, GradOutputs, LayerGrads], None]


def _recompute_forward(call: Call, work: Work, plan: Plan, grads: LayerGrads) -> Held:
    """For any loss. It only adds up each row."""
    state = _label_state(call)
    tiling = plan.forward
    tiles = Tiles(call, tiling, plan.cast, state.logit)
    slices = cover(call.classes, tiling.width)
    for pass_index in range(work.passes if len(slices) > 1 else 1):
        for rows in cover(call.tokens, tiling.rows):
            for classes in slices:
                tile = tiles.build(rows, classes, is_first=classes.start == 0)
                for scorer in call.scorers:
                    if pass_index < max(scorer.passes, 1):
                        scorer.read(tile, pass_index)
    for scorer in call.scorers:
        scorer.finish()
    return Held(grads, call.scorers[0].saved, state, rooms=tiles.rooms if plan.keeps else None)


def _recompute_backward(
    call: Call, work: Work, plan: Plan, held: Held, grad_outputs: GradOutputs, grads: LayerGrads
) -> None:
    assert held.state is not None
    scorer, tiling = call.scorers[0], plan.backward
    scorer.saved = held.saved
    scales = GradOutputs(*[None if x is None else call.whole_scale(x) for x in grad_outputs])

    def write_grads(tile: Tile, out: Tensor) -> None:
        scorer.write_grads(tile, scales, out)

    all_rounds = rounds(work, tiling)
    tiles = Tiles(call, tiling, plan.cast, held.state.logit, grads.weight is not None, held.rooms)
    holds_all = len(all_rounds) > 1 and not tiling.is_whole
    input_sums = None if grads.input is None else InputSums(call, grads.input, tiling, holds_all)
    for sums in backward_in_tiles(call, tiles, tiling, all_rounds, write_grads, grads, input_sums):
        sums.settle(call)


def _whole_rows_forward(call: Call, work: Work, plan: Plan, grads: LayerGrads) -> Held:
    """For any loss. It finds the gradients, and the backward only scales them."""
    state = _label_state(call)
    scale = call.forward_scale()
    scorer, *readers = call.scorers

    def write_grads(tile: Tile, out: Tensor) -> None:
        for reader in readers:
            reader.read(tile)
        scorer.read_with_grads(tile, scale, out)

    tiles = Tiles(call, plan.forward, plan.cast, state.logit, cleared=grads.weight is not None)
    input_sums = None if grads.input is None else InputSums(call, grads.input, plan.forward, waits=True)
    one_round = [(slice(0, call.classes), plan.own)]
    (head_sums,) = backward_in_tiles(call, tiles, plan.forward, one_round, write_grads, grads, input_sums, waits=True)
    return Held(grads, scorer.saved, state, input_sums.factors if input_sums else None, head_sums)


def _whole_rows_backward(
    call: Call, work: Work, plan: Plan, held: Held, grad_outputs: GradOutputs, grads: LayerGrads
) -> None:
    assert held.head_sums is not None
    assert grad_outputs.first is not None
    scale = call.remaining_scale(grad_outputs.first)
    if grads.input is not None:
        scale_input_grad(call, grads.input, held.input_factors, scale)
    held.head_sums.settle(call, scale)


def _label_state(call: Call) -> State:
    if not call.replaces_labels:
        return State(None)
    state = State(call.layer.input.new_empty(call.tokens, dtype=acc_dtype(call.layer.dtype)))
    call.steps.start(call.layer, call.used, call.batch, state, None)
    return state


class Room(NamedTuple):
    """For the powers of some classes, and the shift that each token had when they were written."""

    classes: slice
    powers: Tensor
    shifts: Tensor

    def part(self, rows: slice, classes: slice | None = None) -> "Room":
        classes = classes or self.classes
        return Room(classes, self.powers[rows, : length(classes)], self.shifts[rows])


def _cross_entropy_forward(call: Call, work: Work, plan: Plan, grads: LayerGrads) -> Held:
    """As in FlashAttention, a chunk's tiles are multiplied into sums before their rows' totals are known.

    The division comes last, so the input's gradient needs no whole row. The head's needs those totals, so the tiles
    that fit are stored until they are known, and the backward builds the others again.
    """
    layer = call.layer
    steps = call.steps
    terms = _terms(call)
    tiling = plan.forward
    state = empty_state(layer.input, call.tokens, layer.dtype)
    scale = call.forward_scale()
    head_sum = None if terms.spread is None else _column_sums(layer.weight, acc_dtype(layer.dtype))
    steps.start(layer, call.used, call.batch, state, head_sum)
    if head_sum is not None and layer.bias is not None:
        state.logit_sum.add_(_column_sums(layer.bias[:, None], head_sum.dtype))

    keeps = bool(plan.stores) and not plan.adds
    height = call.tokens if keeps else min(tiling.rows, call.tokens)
    stores = [_room(call, work, height, store, grads.weight) for store in plan.stores]
    # The other classes come first, and pass through a store that is not yet written.
    passage = max(stores, key=lambda room: length(room.classes), default=None)
    passage = passage or _room(call, work, height, Store(slice(0, tiling.width), None), None)
    passing = parts(call.classes, tiling.width, plan.stored) if stores else cover(call.classes, tiling.width)
    readers = call.readers
    tiles = Tiles(call, tiling, plan.cast, state.logit if readers else None)
    input_sums = None if grads.input is None else InputSums(call, grads.input, tiling, waits=True)
    head_sums = HeadSums(grads, slice(0, plan.stored), plan.own) if plan.adds else None

    for rows in cover(call.tokens, tiling.rows):
        mine = state.part(rows)
        common = call.common.part(rows)
        place = rows if keeps else slice(0, length(rows))
        sums = input_sums.of(rows) if input_sums else None
        stored = [room.part(place) for room in stores]
        for index, (classes, powers, shifts) in enumerate([*(passage.part(place, x) for x in passing), *stored]):
            tile = tiles.build(rows, classes, index == 0, out=powers)
            for reader in readers:
                reader.read(tile)
            steps.powers(mine, tile.logits, powers, classes.start, shifts, sums if index else None, common)
            if sums is not None:
                tiles.head.add_input_grad(powers, classes, sums, first=index == 0)
        if call.common.group is not None:
            _merge_ranks(mine, call.common.group)
        steps.finish(layer, mine, terms, common, scale[rows], call.scorers[0].values[0][rows], sums, shifts, head_sum)
        if input_sums is not None:
            input_sums.store(rows)
        if head_sums is not None:
            states = tiles.head.scaled_states(rows, mine.of_states)
            for room in stored:
                head_sums.add(
                    _ready(call, mine, room, None, common), room.classes, states, mine.of_states, rows.start == 0
                )
    for reader in readers:
        reader.finish()
    factors = input_sums.factors if input_sums else None
    return Held(
        grads,
        call.scorers[0].saved if call.scorers[0].has_more else RowStats(),
        state,
        factors,
        head_sums,
        plan.stored,
        [*stores] if keeps else [],
    )


def _cross_entropy_backward(
    call: Call, work: Work, plan: Plan, held: Held, grad_outputs: GradOutputs, grads: LayerGrads
) -> None:
    state = held.state
    assert state is not None
    assert grad_outputs.first is not None
    remaining = call.remaining_scale(grad_outputs.first)
    scale = remaining.expand(call.tokens)
    if grads.input is not None:
        scale_input_grad(call, grads.input, held.input_factors, scale)
    if held.head_sums is not None:
        held.head_sums.settle(call, remaining)
    if held.stores:
        _multiply_stores(call, plan, held, scale, grads)
    if not work.wanted.head or 0 < held.stored == call.classes:
        return

    chunks = {rows.start: (state.part(rows), scale[rows]) for rows in cover(call.tokens, plan.backward.rows)}

    def write_grads(tile: Tile, out: Tensor) -> None:
        mine, grad_output = chunks[tile.rows.start]
        call.steps.tile_grads(
            mine, tile.logits, out, tile.classes.start, None, grad_output, call.common.part(tile.rows)
        )

    tiles = Tiles(call, plan.backward, plan.cast, None, cleared=grads.weight is not None)
    for sums in backward_in_tiles(
        call, tiles, plan.backward, rounds(work, plan.backward, held.stored), write_grads, grads, None
    ):
        sums.settle(call)


def _multiply_stores(call: Call, plan: Plan, held: Held, scale: Tensor, grads: LayerGrads) -> None:
    """In order, since each part of the gradient is written over stores that are spent."""
    layer, state = call.layer, held.state
    assert state is not None
    factors = chained(state.of_states, scale) if _terms(call).defers(layer.dtype) else state.of_states
    shape = call.tokens, layer.weight.shape[1] * (grads.weight is not None)
    if grads.weight is None or plan.states_offset is None:
        states = layer.input.new_empty(shape, dtype=layer.dtype)
    else:
        states = borrow(grads.weight, plan.states_offset, shape[0] * shape[1], layer.dtype).view(shape)
    if grads.weight is not None:
        call.steps.copy_rows(Span(layer.input, slice(0, call.tokens), call.used), whole(states), factors)
    sums = HeadSums(grads, slice(0, plan.stored), 0, is_direct=True)
    while held.stores:
        room = Room(*held.stores.pop(0))
        sums.add(_ready(call, state, room, scale, call.common), room.classes, states, factors, first=True)


def _ready(call: Call, state: State, room: Room, scale: Tensor | None, common: ParsedRowOptions) -> Tensor:
    """Stored powers as the tile that the states multiply. If the terms defer, the states take the `scale`."""
    classes, powers, shifts = room
    if _terms(call).defers(powers.dtype):
        call.steps.place_labels(state, powers, classes.start, shifts)
    else:
        call.steps.tile_grads(state, powers, powers, classes.start, shifts, scale, common)
    return powers


def _room(call: Call, work: Work, rows: int, store: Store, grad: Tensor | None) -> Room:
    width = length(store.classes)
    dtype = call.layer.dtype
    owner, offset = grad, store.offset
    if owner is None or offset is None:
        owner = call.layer.input.new_empty(store_bytes(work, rows, width), dtype=torch.uint8)
        offset = 0
    powers = borrow(owner, offset, rows * padded(width), dtype).view(rows, padded(width))
    return Room(store.classes, powers[:, :width], borrow(owner, offset + powers.nbytes, rows, acc_dtype(dtype)))


def _merge_ranks(state: State, group: str) -> None:
    """Each rank has had a shift of its own. Only the label's owner has its logit and its weight."""
    owned = state.logit, state.weight, state.logit_sum
    everyones = sharding.gather(torch.stack([state.shift, state.others, *owned])[None], group)
    shifts, others = everyones[:, 0], everyones[:, 1]
    for field, total in zip(owned, everyones[:, 2:].sum(0), strict=True):
        field.copy_(total)
    state.shift.copy_(shifts.amax(0))
    state.others.copy_((others * (shifts - state.shift).exp()).sum(0))


def _column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A CPU would first upcast the whole matrix."""
    total = matrix.new_zeros(matrix.shape[1], dtype=dtype)
    for block in places(matrix) if matrix.is_cpu else [()]:
        total += matrix[block].sum(0, dtype=dtype)
    return total


def _terms(call: Call) -> Terms:
    terms = call.scorers[0].terms
    assert terms is not None
    return terms


SCHEDULES = {
    RECOMPUTE: Schedule(_recompute_forward, _recompute_backward),
    WHOLE_ROWS: Schedule(_whole_rows_forward, _whole_rows_backward),
    GRAD_IN_FORWARD: Schedule(_cross_entropy_forward, _cross_entropy_backward),
}
