"""The steps around the matmuls, in torch, a block of rows at a time. `state.py` has the maths."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import CPU_BLOCK
from tkernels.host.labels import classify
from tkernels.host.reduction import chained
from tkernels.templates.linear_head.layer import Layer, Span, as_rows
from tkernels.templates.linear_head.plan import length, parts
from tkernels.templates.linear_head.state import ELSEWHERE, IGNORED, State, Steps, Terms, range_of
from tkernels.templates.rows.autograd_backend import adjusted
from tkernels.templates.rows.batch import Batch, ParsedRowOptions

# A block's few wide temporaries then stay small beside the budget.
DEVICE_BLOCK = 2**21
LOWEST = -3.0e38


def copy_rows(source: Span, out: Span, factors: Tensor | None = None) -> None:
    """out = source * factors, which are one for each row or for all. Where either is 0, so is the result."""
    for block in _blocks(source.tensor, length(source.rows), source.tensor.shape[-1]):
        values = _read(source, block)
        if factors is not None:
            factor = factors.expand(length(source.rows))[block, None]
            values = torch.where(factor == 0, 0.0, chained(values.to(acc_dtype(values.dtype)), factor))
        tensor, index = _locate(out, block)
        tensor[index] = values.to(tensor.dtype)


def start(layer: Layer, used: Tensor | None, batch: Batch, state: State, head_sum: Tensor | None) -> None:
    """Find each label's logit and, if the state has more fields, begin them."""
    assert batch.target is not None
    tokens = len(state.logit)
    dtype = state.logit.dtype
    classes, hidden = layer.weight.shape
    counts, _ = classify(batch.target, batch.good_labels, batch.common.ignore_index)
    mine = counts & (batch.target.long() < classes)
    column = torch.where(mine, batch.target.long(), ELSEWHERE)
    for block in _blocks(layer.input, tokens, hidden):
        x = _read(Span(layer.input, slice(0, tokens), used), block).to(layer.dtype).to(dtype)
        x = torch.where(counts[block, None], x, 0.0)
        state.logit[block] = (x * _at_labels(layer.weight, column[block]).to(layer.dtype)).sum(1)
        if state.shift is not None:
            state.logit_sum[block] = 0.0 if head_sum is None else (x * head_sum).sum(1)
    if layer.bias is not None:
        state.logit.add_(_at_labels(layer.bias[:, None], column)[:, 0].to(layer.dtype))
    if state.shift is not None:
        shift = (adjusted(state.logit, batch.common) - range_of(layer.dtype).start).clamp(min=LOWEST)
        state.column.copy_(torch.where(counts, column, IGNORED))
        state.weight.copy_(mine if batch.weight is None else _at_labels(batch.weight[:, None], column)[:, 0])
        state.shift.copy_(torch.where(mine, shift, LOWEST))
        state.others.zero_()


def powers(
    state: State,
    logits: Tensor,
    tile: Tensor,
    first_class: int,
    shifts: Tensor,
    sums: Tensor | None,
    common: ParsedRowOptions,
) -> None:
    """Turn `logits` into a `tile` of powers with these `shifts`. Earlier tiles' `sums` follow a shift that rises."""
    start, limit = range_of(tile.dtype)
    for block in _blocks(tile, *tile.shape) if tile.shape[1] else ():
        mine = state.part(block)
        raw = logits[block].to(state.shift.dtype)
        z = adjusted(raw, common.part(block)).masked_fill(
            _is_label(mine, first_class, raw) | _is_ignored(mine), -math.inf
        )
        top = z.amax(1)
        shift = torch.where(top - mine.shift > limit, top - start, mine.shift)
        shrink = (mine.shift - shift).exp()
        found = z.sub_(shift[:, None]).exp_()
        mine.others.mul_(shrink).add_(found.sum(1))
        mine.shift.copy_(shift)
        tile[block] = found if common.softcap is None else chained(found, _cap_grad(raw, common.part(block)))
        if sums is not None:
            sums[block] *= shrink[:, None]
    shifts.copy_(state.shift)


def finish(
    layer: Layer,
    state: State,
    terms: Terms,
    common: ParsedRowOptions,
    scale: Tensor,
    losses: Tensor,
    sums: Tensor | None,
    sums_shifts: Tensor,
    head_sum: Tensor | None,
) -> None:
    """Find each token's loss and its factors times `scale`, and turn its `sums` into the input's gradient."""
    z = adjusted(state.logit, common)
    cap_grad = _cap_grad(state.logit, common)
    counts = state.column != IGNORED
    own = (z - state.shift).exp()
    others = state.others
    target = state.weight * terms.on_target
    total, factor = own + others, scale * common.logit_scale
    neg_log_prob = torch.where(others < own, (others / own).log1p(), (state.shift - z) + total.log())
    lse = torch.where(others < own, z + neg_log_prob, state.shift + total.log())
    loss = torch.where(target == 0, 0 * total.log(), target * neg_log_prob)
    pull = torch.zeros_like(total)
    if terms.spread is not None:
        pull += 1 - terms.on_target
        loss += pull * lse - terms.spread * common.logit_scale * state.logit_sum
    if terms.z_loss is not None:
        loss, pull = loss + terms.z_loss * lse * lse, pull + 2 * terms.z_loss * lse

    losses.copy_(torch.where(counts, loss, 0.0))
    state.of_powers.copy_(torch.where(counts, factor * ((target + pull) / total), 0.0))
    state.at_label.copy_(torch.where(counts, factor * cap_grad * ((pull * own - target * others) / total), 0.0))
    state.of_all.copy_(torch.where(counts, factor * (0.0 if terms.spread is None else terms.spread), 0.0))
    rounded = state.label_power.copy_(-others * cap_grad).to(layer.dtype)
    undone = state.of_powers * torch.where(rounded == 0, 1.0, state.label_power / rounded)
    state.of_states.copy_(undone if terms.defers(layer.dtype) else counts)
    if sums is None:
        return
    sums *= (state.of_powers * (sums_shifts - state.shift).exp())[:, None]
    for block in _blocks(sums, *sums.shape):
        sums[block] += _at_labels(layer.weight, state.column[block]).to(layer.dtype) * state.at_label[block, None]
    if head_sum is not None:
        sums.addcmul_(state.of_all[:, None], head_sum, value=-1)


def place_labels(state: State, tile: Tensor, first_class: int, shifts: Tensor) -> None:
    """Bring stored powers to their tokens' last shifts, and put in the labels' terms."""
    for block in _blocks(tile, *tile.shape):
        mine = state.part(block)
        found = tile[block] * (shifts[block] - mine.shift).exp()[:, None]
        tile[block] = torch.where(_is_label(mine, first_class, found), mine.label_power[:, None], found)


def tile_grads(
    state: State,
    logits: Tensor,
    tile: Tensor,
    first_class: int,
    shifts: Tensor | None,
    grad_output: Tensor | None,
    common: ParsedRowOptions,
) -> None:
    """Write the gradient into `tile`, from `logits` or, if they come with `shifts`, from stored powers."""
    for block in _blocks(tile, *tile.shape):
        mine = state.part(block)
        raw = logits[block].to(state.shift.dtype)
        factors = [x[:, None] for x in (mine.of_powers, mine.at_label, mine.of_all)]
        if grad_output is not None:
            factors = [chained(x, grad_output.expand(len(tile))[block, None]) for x in factors]
        if shifts is None:
            found = (adjusted(raw, common.part(block)) - mine.shift[:, None]).exp().minimum(mine.others[:, None])
            found = found.mul_(_cap_grad(raw, common.part(block))).masked_fill_(_is_ignored(mine), 0.0)
        else:
            found = raw * (shifts[block] - mine.shift).exp()[:, None]
        tile[block] = torch.where(_is_label(mine, first_class, raw), factors[1], found.mul_(factors[0])).sub_(
            factors[2]
        )


def _blocks(like: Tensor, rows: int, columns: int) -> Iterator[slice]:
    yield from parts(rows, max((CPU_BLOCK if like.is_cpu else DEVICE_BLOCK) // max(columns, 1), 1))


def _locate(span: Span, block: slice) -> tuple[Tensor, Any]:
    """A view of the span's tensor, and the index of a block of its rows there."""
    rows = slice(span.rows.start + block.start, span.rows.start + block.stop)
    if (matrix := as_rows(span.tensor, span.used)) is not None:
        return matrix, rows
    position = torch.arange(rows.start, rows.stop, device=span.tensor.device) if span.used is None else span.used[rows]
    index: list[Tensor] = []
    for size in reversed(span.tensor.shape[:-1]):
        position, index = position // size, [position % size, *index]
    return span.tensor[None], (position, *index)


def _read(span: Span, block: slice) -> Tensor:
    tensor, index = _locate(span, block)
    return tensor[index]


def _at_labels(rows: Tensor, column: Tensor) -> Tensor:
    """0 for a token whose label is not among them."""
    if len(rows) == 0:
        return rows.new_zeros((len(column), rows.shape[1]))
    return torch.where(column[:, None] >= 0, rows.index_select(0, column.clamp(min=0)), 0.0)


def _is_label(state: State, first_class: int, tile: Tensor) -> Tensor:
    found: Tensor = state.column[:, None] == torch.arange(first_class, first_class + tile.shape[1], device=tile.device)
    return found


def _is_ignored(state: State) -> Tensor:
    found: Tensor = state.column[:, None] == IGNORED
    return found


def _cap_grad(logits: Tensor, common: ParsedRowOptions) -> Tensor:
    """1 - tanh^2 would be all rounding error near the cap."""
    if common.softcap is None:
        return logits.new_ones(())
    common = common.beside(logits)
    assert common.softcap is not None
    return (logits * common.logit_scale / common.softcap).cosh_().square_().reciprocal_()


STEPS = Steps(copy_rows, start, powers, finish, place_labels, tile_grads)
