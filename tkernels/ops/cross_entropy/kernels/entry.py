"""The kernels. Tensors with a number or two for each row are contiguous, and `slots` are a row's strides in them.

Ignored rows are never read: they are masked out of every tile.
"""

import triton
import triton.language as tl

from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile, ends_tile, own_rows
from tkernels.blocks.numerics import given, wide_scalar
from tkernels.blocks.softmax import no_logits
from tkernels.blocks.strided import count_tiles, offsets, positions
from tkernels.ops.cross_entropy.kernels.access import (
    beside,
    read_dials,
    read_factors,
    read_label_logits,
    read_logits,
    read_masses,
    read_targets,
    store_kept,
    store_losses,
    write_gradient,
)
from tkernels.ops.cross_entropy.kernels.formula import (
    Pullback,
    Summary,
    gradient,
    loss_and_rate,
    with_shares,
    with_tile,
)


@triton.jit
def cross_entropy_rows(
    logits,
    labels,
    probabilities,
    weights,
    upstream,
    losses,
    partials,
    partial_counts,
    kept,
    grads,
    rows,
    columns,
    slots,
    ignore_index,
    logit_scale: tl.float64,
    softcap: tl.float64,
    z_loss: tl.float64,
    on_target: tl.float64,
    spread: tl.float64,
    dials_pointer,
    scale: tl.float64,
    divisor: tl.float64,
    divisor_pointer,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The loss of whole rows and, with `grads`, their gradient, which may overwrite the logits.

    The sweep for the loss runs down to tile 0, and that for the gradient back up from it. So tile 0 stays in
    registers, a row of one tile is read once, and the other tiles come back in the order that suits the L2 cache.
    """
    DTYPE: tl.constexpr = wide_scalar(0, logits).dtype
    dials = read_dials((logit_scale, softcap, z_loss, on_target, spread), dials_pointer, DTYPE)
    row, live, first = own_rows(rows, ROWS)
    sizes, tiles = rows[1], count_tiles(columns[0], COLUMNS)
    targets = read_targets(labels, weights, row, sizes, live, columns[0], ignore_index, DTYPE)

    summary = read_label_logits(logits + first, columns[2][0], targets, live, dials, CAPPED)
    for step in range(1, tiles):
        tile = body_tile(first, targets.wanted, columns, tiles - step, COLUMNS, VECTOR, ACCESS)
        z = read_logits(logits + tile[0], tile[2], dials, CAPPED, "" if grads is None else "evict_last")
        summary = with_tile(summary, z, read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED))
    if ACCESS == "peeled":
        ends = ends_tile(first, targets.wanted, columns, VECTOR)
        end_z = read_logits(logits + ends[0], ends[2], dials, CAPPED, "")
        end_masses = read_masses(probabilities, weights, row, sizes, ends, dials, SMOOTHED)
        summary = with_tile(summary, end_z, end_masses)
    held = body_tile(first, targets.wanted, columns, 0, COLUMNS, VECTOR, ACCESS)
    held_z = read_logits(logits + held[0], held[2], dials, CAPPED, "")
    held_masses = read_masses(probabilities, weights, row, sizes, held, dials, SMOOTHED)
    summary = with_tile(summary, held_z, held_masses)

    loss, rate = loss_and_rate(summary, targets, dials.z_loss)
    slot = offsets(row, sizes, slots)
    store_losses(losses, partials, partial_counts, loss, targets.weight, slot, live, divisor, divisor_pointer)
    store_kept(kept, summary.peak, rate, slot, live)

    if grads is not None:
        # In place, one warp could overwrite the label's logit before another has gathered it.
        tl.debug_barrier()
        factor = read_factors(upstream, scale, divisor, divisor_pointer, row, sizes, targets.wanted, dials)
        pullback = Pullback(summary.peak, rate, factor, targets)
        held = body_tile(first, live, columns, 0, COLUMNS, VECTOR, ACCESS)
        held_grad = gradient(held_z, held_masses, held[1], pullback, dials, CAPPED)
        tl.store(beside(grads, row, sizes, held), held_grad, held[2])
        if ACCESS == "peeled":
            ends = ends_tile(first, live, columns, VECTOR)
            end_grad = gradient(end_z, end_masses, ends[1], pullback, dials, CAPPED)
            tl.store(beside(grads, row, sizes, ends), end_grad, ends[2])
        for step in range(1, tiles):
            tile = body_tile(first, live, columns, step, COLUMNS, VECTOR, ACCESS)
            write_gradient(logits, probabilities, weights, grads, row, sizes, tile, pullback, dials, CAPPED, SMOOTHED)


@triton.jit
def cross_entropy_backward(
    logits,
    labels,
    probabilities,
    weights,
    upstream,
    kept,
    grads,
    rows,
    columns,
    slots,
    ignore_index,
    logit_scale: tl.float64,
    softcap: tl.float64,
    z_loss: tl.float64,
    on_target: tl.float64,
    spread: tl.float64,
    dials_pointer,
    scale: tl.float64,
    divisor: tl.float64,
    divisor_pointer,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The gradient from each row's peak and rate. The columns may be any slice of the classes."""
    DTYPE: tl.constexpr = kept.dtype.element_ty
    dials = read_dials((logit_scale, softcap, z_loss, on_target, spread), dials_pointer, DTYPE)
    row, live, first = own_rows(rows, ROWS)
    sizes, slot = rows[1], offsets(row, rows[1], slots)
    targets = read_targets(labels, weights, row, sizes, live, columns[0], ignore_index, DTYPE)
    factor = read_factors(upstream, scale, divisor, divisor_pointer, row, sizes, targets.wanted, dials)
    pullback = Pullback(tl.load(kept + 2 * slot, live), tl.load(kept + 2 * slot + 1, live), factor, targets)

    for step in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        tile = body_tile(first, live, columns, step, COLUMNS, VECTOR, ACCESS)
        write_gradient(logits, probabilities, weights, grads, row, sizes, tile, pullback, dials, CAPPED, SMOOTHED)
    if ACCESS == "peeled":
        ends = ends_tile(first, live, columns, VECTOR)
        write_gradient(logits, probabilities, weights, grads, row, sizes, ends, pullback, dials, CAPPED, SMOOTHED)


@triton.jit
def cross_entropy_shares(
    logits,
    labels,
    probabilities,
    weights,
    shares,
    rows,
    columns,
    slots,
    ignore_index,
    logit_scale: tl.float64,
    softcap: tl.float64,
    z_loss: tl.float64,
    on_target: tl.float64,
    spread: tl.float64,
    dials_pointer,
    CAPPED: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Summarise part of each row, when other programs or other GPUs have the rest. `shares` is [parts, 4, rows]."""
    DTYPE: tl.constexpr = shares.dtype.element_ty
    dials = read_dials((logit_scale, softcap, z_loss, on_target, spread), dials_pointer, DTYPE)
    row, live, first = own_rows(rows, ROWS)
    sizes, part = rows[1], tl.program_id(1)
    targets = read_targets(labels, weights, row, sizes, live, columns[0], ignore_index, DTYPE)

    summary = read_label_logits(logits + first, columns[2][0], targets, part == 0, dials, CAPPED)
    for step in range(part, count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        tile = body_tile(first, targets.wanted, columns, step, COLUMNS, VECTOR, ACCESS)
        z = read_logits(logits + tile[0], tile[2], dials, CAPPED, "")
        summary = with_tile(summary, z, read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED))
    if ACCESS == "peeled":
        ends = ends_tile(first, targets.wanted, columns, VECTOR)
        end_z = read_logits(logits + ends[0], ends[2], dials, CAPPED, "")
        summary = with_tile(summary, end_z, read_masses(probabilities, weights, row, sizes, ends, dials, SMOOTHED))

    for field in tl.static_range(4):
        tl.store(shares + (4 * part.to(tl.int64) + field) * rows[0] + offsets(row, sizes, slots), summary[field], live)


@triton.jit
def cross_entropy_merge(
    shares,
    labels,
    weights,
    losses,
    partials,
    partial_counts,
    kept,
    count,
    sizes,
    parts,
    classes,
    ignore_index,
    z_loss: tl.float64,
    z_loss_pointer,
    divisor: tl.float64,
    divisor_pointer,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The loss of rows from their shares."""
    DTYPE: tl.constexpr = shares.dtype.element_ty
    row = positions(tl.program_id(0), count, ROWS)
    live = row < count
    targets = read_targets(labels, weights, row, sizes, live, classes, ignore_index, DTYPE)

    lowest, zero = no_logits(ROWS, DTYPE)
    summary = Summary(lowest, zero, zero, zero)
    for step in range(count_tiles(parts, COLUMNS)):
        part = positions(step, parts, COLUMNS).to(tl.int64)[None, :]
        mask = live[:, None] & (part < parts)
        start = shares + row[:, None]
        tile = Summary(
            tl.load(start + 4 * part * count, mask, other=float("-inf")),
            tl.load(start + (4 * part + 1) * count, mask, other=0.0),
            tl.load(start + (4 * part + 2) * count, mask, other=0.0),
            tl.load(start + (4 * part + 3) * count, mask, other=0.0),
        )
        summary = with_shares(summary, tile)

    loss, rate = loss_and_rate(summary, targets, given(z_loss, z_loss_pointer, DTYPE))
    slot = row.to(tl.int64)
    store_losses(losses, partials, partial_counts, loss, targets.weight, slot, live, divisor, divisor_pointer)
    store_kept(kept, summary.peak, rate, slot, live)


@triton.jit
def count_labels(labels, weights, partials, count, sizes, classes, ignore_index, BLOCK: tl.constexpr):
    """The divisor of a mean, which a gradient that is written in the forward needs beforehand."""
    row = positions(tl.program_id(0), count, BLOCK)
    _, weight, _, _ = read_labels(labels, weights, row, sizes, row < count, classes, ignore_index)
    tl.store(partials + tl.program_id(0), tl.sum(weight.to(partials.dtype.element_ty)))
