"""The kernels. Tensors with a few numbers for each row are contiguous, and `slots` are a row's strides in them.

Ignored rows are never read: they are masked out of every tile. FEW is the class count if that is small, and else
None: as a constant, it removes the work of a tile's empty lanes. TWO_MEANS is `Batch.two_means`.
"""

import triton
import triton.language as tl

from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile, ends_tile, own_rows, peel
from tkernels.blocks.numerics import given, wide_scalar
from tkernels.blocks.reduction import averaged, sum_all
from tkernels.blocks.strided import count_tiles, offsets, positions
from tkernels.ops.cross_entropy.kernels.access import (
    read_dials,
    read_gradient,
    read_label_logits,
    read_logits,
    read_masses,
    read_pullback,
    read_targets,
    store_counts,
    store_kept,
    store_losses,
    store_tile,
    tile_to_read,
    with_label_mass,
)
from tkernels.ops.cross_entropy.kernels.formula import (
    Kept,
    gradient,
    losses_and_kept,
    no_classes,
    with_label,
    with_shares,
    with_tile,
)
from tkernels.ops.cross_entropy.kernels.sweep import reads_column, summarise_tiles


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
    FORM: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    Z_LOSS: tl.constexpr,
    TWO_MEANS: tl.constexpr,
    FEW: tl.constexpr,
    ONE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The loss of whole rows and, with `grads`, their gradient, which may overwrite the logits.

    The sweep for the loss runs down to tile 0, and that for the gradient back up from it. So tile 0 stays in
    registers, a row of one tile is read once, and the other tiles come back in the order that suits the L2 cache.
    """
    columns = (columns[0] if FEW is None else FEW, columns[1], columns[2])
    DTYPE: tl.constexpr = wide_scalar(0, logits).dtype
    dials = read_dials((logit_scale, softcap, z_loss, on_target, spread), dials_pointer, DTYPE)
    row, live, first = own_rows(rows, ROWS)
    sizes, tiles = rows[1], 1 if ONE_TILE else count_tiles(columns[0], COLUMNS)
    targets = read_targets(labels, weights, row, sizes, live, columns[0], ignore_index, DTYPE)

    label_logit, label_mass = read_label_logits(logits + first, columns[2][0], targets, live, dials, FORM)
    HOLDS: tl.constexpr = ONE_TILE or grads is not None
    if ONE_TILE:
        summary = no_classes(ROWS, DTYPE)
    else:
        summary = summarise_tiles(
            logits, probabilities, weights, row, sizes, first, targets.wanted, columns, dials,
            HOLDS, FORM, SMOOTHED, VECTOR, ACCESS, FEW, COLUMNS,
        )  # fmt: skip
    if HOLDS:
        held = tile_to_read(first, targets.wanted, columns, 0, COLUMNS, VECTOR, ACCESS, FEW)
        held_z, held_slope = read_logits(logits + held[0], held[2], dials, FORM, "")
    if ACCESS == "peeled":
        ends = ends_tile(first, targets.wanted, columns, VECTOR)
        end_z, end_slope = read_logits(logits + ends[0], ends[2], dials, FORM, "")
        end_masses = read_masses(probabilities, weights, row, sizes, ends, dials, SMOOTHED)
        summary = with_tile(summary, end_z, end_masses)
    if HOLDS:
        held_masses = read_masses(probabilities, weights, row, sizes, held, dials, SMOOTHED)
        summary = with_tile(summary, held_z, held_masses)

    entropy, z_term, numbers = losses_and_kept(with_label(summary, label_logit, label_mass), targets, dials.z_loss)
    slot = offsets(row, sizes, slots)
    store_losses(
        losses, partials, partial_counts, entropy, z_term, targets, slot, live, divisor, divisor_pointer, TWO_MEANS
    )
    store_kept(kept, numbers, slot, live)

    if grads is not None:
        # In place, one warp could overwrite the label's logit before another has gathered it.
        tl.debug_barrier()
        pullback = read_pullback(
            numbers, targets, upstream, scale, divisor, divisor_pointer, row, sizes, dials, Z_LOSS, TWO_MEANS
        )
        # Counted from the end of the ragged head, the columns are in aligned runs.
        head = peel(first, columns[0], VECTOR)[0] if ACCESS == "peeled" else 0
        lane = positions(0, columns[0], COLUMNS)[None, :]
        held_masses = with_label_mass(held_masses, lane, targets.label - head, label_mass, VECTOR)
        held_grad = gradient(held_z, held_slope, held_masses, pullback)
        store_tile(grads, held_grad, row, sizes, body_tile(first, live, columns, 0, COLUMNS, VECTOR, ACCESS))
        if ACCESS == "peeled":
            end_masses = with_label_mass(end_masses, ends[1], targets.label, label_mass, 1)
            end_grad = gradient(end_z, end_slope, end_masses, pullback)
            store_tile(grads, end_grad, row, sizes, ends_tile(first, live, columns, VECTOR))
        for step in range(1, tiles):
            tile = tile_to_read(first, targets.wanted, columns, step, COLUMNS, VECTOR, ACCESS, FEW)
            grad = read_gradient(
                logits, probabilities, weights, row, sizes, tile, targets, pullback, dials, FORM, SMOOTHED
            )
            store_tile(grads, grad, row, sizes, body_tile(first, live, columns, step, COLUMNS, VECTOR, ACCESS))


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
    FORM: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    Z_LOSS: tl.constexpr,
    TWO_MEANS: tl.constexpr,
    FEW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The gradient from what the forward kept of each row. The columns may be one rank's slice of the classes."""
    columns = (columns[0] if FEW is None else FEW, columns[1], columns[2])
    DTYPE: tl.constexpr = kept.dtype.element_ty
    dials = read_dials((logit_scale, softcap, z_loss, on_target, spread), dials_pointer, DTYPE)
    row, live, first = own_rows(rows, ROWS)
    sizes, slot = rows[1], offsets(row, rows[1], slots)
    targets = read_targets(labels, weights, row, sizes, live, columns[0], ignore_index, DTYPE)
    numbers = Kept(*[tl.load(kept + 3 * slot + field, live) for field in (0, 1, 2)])
    pullback = read_pullback(
        numbers, targets, upstream, scale, divisor, divisor_pointer, row, sizes, dials, Z_LOSS, TWO_MEANS
    )

    for step in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        tile = tile_to_read(first, targets.wanted, columns, step, COLUMNS, VECTOR, ACCESS, FEW)
        grad = read_gradient(logits, probabilities, weights, row, sizes, tile, targets, pullback, dials, FORM, SMOOTHED)
        store_tile(grads, grad, row, sizes, body_tile(first, live, columns, step, COLUMNS, VECTOR, ACCESS))
    if ACCESS == "peeled":
        ends = ends_tile(first, targets.wanted, columns, VECTOR)
        end_grad = read_gradient(
            logits, probabilities, weights, row, sizes, ends, targets, pullback, dials, FORM, SMOOTHED
        )
        store_tile(grads, end_grad, row, sizes, ends_tile(first, live, columns, VECTOR))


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
    FORM: tl.constexpr,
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

    # Against the peak of another part, the label's pull would be negative, and would cancel in the merge.
    mine = reads_column(targets.label, first, columns[0], VECTOR, ACCESS, COLUMNS)
    label_logit, label_mass = read_label_logits(logits + first, columns[2][0], targets, mine, dials, FORM)
    summary = summarise_tiles(
        logits, probabilities, weights, row, sizes, first, targets.wanted, columns, dials,
        False, FORM, SMOOTHED, VECTOR, ACCESS, None, COLUMNS,
    )  # fmt: skip
    if ACCESS == "peeled":
        ends = ends_tile(first, targets.wanted, columns, VECTOR)
        end_z, _ = read_logits(logits + ends[0], ends[2], dials, FORM, "")
        summary = with_tile(summary, end_z, read_masses(probabilities, weights, row, sizes, ends, dials, SMOOTHED))
    summary = with_label(summary, label_logit, label_mass)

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
    TWO_MEANS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The loss of rows from their shares. PARTS is a power of two that is at least `parts`."""
    DTYPE: tl.constexpr = shares.dtype.element_ty
    row = positions(tl.program_id(0), count, (BLOCK + PARTS - 1) // PARTS)
    live = row < count
    targets = read_targets(labels, weights, row, sizes, live, classes, ignore_index, DTYPE)

    part = tl.arange(0, PARTS).to(tl.int64)[None, :]
    start, mask = shares + row[:, None], live[:, None] & (part < parts)
    peaks = tl.load(start + 4 * part * count, mask, other=float("-inf"))
    rests = tl.load(start + (4 * part + 1) * count, mask, other=0.0)
    masses = tl.load(start + (4 * part + 2) * count, mask, other=0.0)
    pulls = tl.load(start + (4 * part + 3) * count, mask, other=0.0)
    summary = with_shares(no_classes(row.shape[0], DTYPE), peaks, rests, masses, pulls)

    entropy, z_term, numbers = losses_and_kept(summary, targets, given(z_loss, z_loss_pointer, DTYPE))
    slot = row.to(tl.int64)
    store_losses(
        losses, partials, partial_counts, entropy, z_term, targets, slot, live, divisor, divisor_pointer, TWO_MEANS
    )
    store_kept(kept, numbers, slot, live)


@triton.jit
def count_labels(
    labels, weights, partials, count, sizes, classes, ignore_index, TWO_MEANS: tl.constexpr, BLOCK: tl.constexpr
):
    """The divisor of a mean, which a gradient that is written in the forward needs beforehand."""
    row = positions(tl.program_id(0), count, BLOCK)
    _, weight, counts, _ = read_labels(labels, weights, row, sizes, row < count, classes, ignore_index)
    store_counts(partials, weight, counts, TWO_MEANS)


@triton.jit
def finish_two_means(partials, partial_counts, loss, counted, count, BLOCK: tl.constexpr):
    """`finish_loss` for partial sums of [2, count]. Without a `loss`, it only adds up the two divisors."""
    total = tl.zeros((), counted.dtype.element_ty)
    for term in tl.static_range(2):
        divisor = sum_all(partial_counts + term * count, count, BLOCK)
        tl.store(counted + term, divisor)
        if loss is not None:
            total += averaged(sum_all(partials + term * count, count, BLOCK), divisor, None)
    if loss is not None:
        tl.store(loss, total)
