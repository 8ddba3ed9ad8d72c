"""The kernels. The numbers scalar0 and scalar1 are the logits' scale and cap, and the rest are the loss's."""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.matrix import ends_tile, peel
from tkernels.blocks.numerics import read_numbers
from tkernels.blocks.strided import count_tiles, offsets, positions
from tkernels.templates.rows.kernels.passes import (
    ends_gradient,
    stats_of_tiles,
    store_gradient,
    stream_gradient,
    streamed_stats,
    with_tile,
)
from tkernels.templates.rows.kernels.records import Label, Rows
from tkernels.templates.rows.kernels.tiles import (
    everywhere,
    locate,
    place_of_labels,
    place_to_read,
    place_to_write,
    read_factors,
    read_label,
    read_rows,
    read_tile,
    with_few_classes,
)
from tkernels.templates.rows.kernels.totals import finish_rows, merged_parts, store_part, with_earlier
from tkernels.templates.rows.kernels.trailing import trail


@triton.jit
def whole_rows(
    loss_fn, reads, writes, matrix,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64,
    scale: tl.float64, divisor: tl.float64,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAG: tl.constexpr,
):  # fmt: skip
    """The loss of whole rows and, with `writes.grads`, their gradient, which may overwrite the logits."""
    matrix = with_few_classes(matrix, LAYOUT)
    slots = (scalar0, scalar1, scalar2, scalar3, scalar4)
    if LAG:
        trail(loss_fn, reads, writes, matrix, slots, scale, divisor, FLAGS, LAYOUT, COLUMNS, LAG)
    else:
        two_passes(loss_fn, reads, writes, matrix, slots, scale, divisor, FLAGS, LAYOUT, ROWS, COLUMNS)


@triton.jit
def two_passes(
    loss_fn, reads, writes, matrix, slots, scale, divisor,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The pass for the loss runs down to tile 0, and that for the gradient back up from it.

    So tile 0 stays in registers, a row of one tile is read once, and the other tiles come back in the order that suits
    the L2 cache.
    """
    HOLDS: tl.constexpr = LAYOUT.one_tile or writes.grads is not None
    PEELED: tl.constexpr = LAYOUT.access == "peeled"
    MEAN: tl.constexpr = LAYOUT.mean
    rows = read_rows(reads, matrix, slots, tl.program_id(0), True, LAYOUT, ROWS)
    columns = matrix[1]
    label = rows.label
    if LAYOUT.checks:
        stop_if(label.bad, BAD_LABEL)
    if len(loss_fn.before):
        earlier = streamed_stats(loss_fn.before, reads, matrix, rows, True, FLAGS, LAYOUT, COLUMNS)
        numbers = rows.numbers + loss_fn.before.finish(earlier, label, rows.numbers[2:], FLAGS)
        rows = Rows(rows.row, rows.live, rows.first, label, numbers)
    if LAYOUT.one_tile:
        stats = loss_fn.empty(ROWS, label.logit.dtype)
    else:
        stats = stats_of_tiles(loss_fn, reads, matrix, rows, HOLDS, HOLDS, FLAGS, LAYOUT, COLUMNS)
    if HOLDS:
        held = read_tile(reads, matrix, rows, place_to_read(matrix, rows, 0, LAYOUT, COLUMNS), LAYOUT, "")
    if PEELED:
        at_ends = ends_tile(rows.first, label.wanted, columns, LAYOUT.vector)
        ends = read_tile(reads, matrix, rows, at_ends, LAYOUT, "")
        stats = with_tile(loss_fn, stats, ends, rows, FLAGS)
    if HOLDS:
        stats = with_tile(loss_fn, stats, held, rows, FLAGS)
    slot = offsets(rows.row, matrix[0][1], matrix[2])
    saved = finish_rows(loss_fn, reads, writes, stats, label, rows.numbers, slot, rows.live, divisor, FLAGS, MEAN)

    if writes.grads is not None:
        # In place, one warp could overwrite the label's logit before another has gathered it.
        tl.debug_barrier()
        factors = read_factors(reads, matrix, rows, scale, divisor, LAYOUT)
        # Counted from the end of the ragged head, the columns are in aligned runs.
        head = peel(rows.first, columns[0], LAYOUT.vector)[0] if PEELED else 0
        on_label = locate(positions(0, columns[0], COLUMNS)[None, :], label.column - head, LAYOUT.vector)
        place = place_to_write(matrix, rows, 0, LAYOUT, COLUMNS)
        store_gradient(loss_fn, writes.grads, matrix, rows, held, on_label, place, saved, factors, FLAGS)
        if PEELED:
            on_end = locate(at_ends[1], label.column, 1)
            end = ends_tile(rows.first, rows.live, columns, LAYOUT.vector)
            store_gradient(loss_fn, writes.grads, matrix, rows, ends, on_end, end, saved, factors, FLAGS)
        if not LAYOUT.one_tile:
            for step in range(1, count_tiles(columns[0], COLUMNS)):
                stream_gradient(
                    loss_fn, reads, writes.grads, matrix, rows, step, saved, factors, FLAGS, LAYOUT, COLUMNS
                )


@triton.jit
def gradients(
    loss_fn, reads, saved, grads, matrix,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64,
    scale: tl.float64, divisor: tl.float64,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """From what the forward saved of each row. The columns may be one rank's slice of the classes."""
    matrix = with_few_classes(matrix, LAYOUT)
    rows = read_rows(
        reads, matrix, (scalar0, scalar1, scalar2, scalar3, scalar4), tl.program_id(0), False, LAYOUT, ROWS
    )
    columns = matrix[1]
    SAVED: tl.constexpr = LAYOUT.saved_count
    start = saved + SAVED * offsets(rows.row, matrix[0][1], matrix[2])
    numbers = ()
    for field in tl.static_range(SAVED):
        numbers += (tl.load(start + field, rows.live),)
    factors = read_factors(reads, matrix, rows, scale, divisor, LAYOUT)

    # Under a cap, instructions bound the loop. Putting the label right afterwards saves it two for each logit.
    LATER: tl.constexpr = LAYOUT.form == "bounded" and ROWS == 1 and not LAYOUT.row_per_thread
    if LATER:
        at_label = place_of_labels(matrix, rows, LAYOUT, COLUMNS)
        label = read_tile(reads, matrix, rows, at_label, LAYOUT, "")
        tl.debug_barrier()
    for step in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        stream_gradient(loss_fn, reads, grads, matrix, rows, step, numbers, factors, FLAGS, LAYOUT, COLUMNS, not LATER)
    if LATER:
        tl.debug_barrier()
        store_gradient(loss_fn, grads, matrix, rows, label, everywhere(True, label), at_label, numbers, factors, FLAGS)
    if LAYOUT.access == "peeled":
        ends_gradient(loss_fn, reads, grads, matrix, rows, numbers, factors, FLAGS, LAYOUT)


@triton.jit
def parts_of_rows(
    loss_fn, reads, partial_stats, earlier, stride, matrix,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The stats of part of each row, when other programs, launches or GPUs have the rest.

    If it ADDS, they join those that other launches have left. `earlier` has the stats of `loss_fn.before`.
    """
    matrix = with_few_classes(matrix, LAYOUT)
    rows = read_rows(reads, matrix, (scalar0, scalar1, scalar2, scalar3, scalar4), tl.program_id(0), True, LAYOUT, ROWS)
    slot = offsets(rows.row, matrix[0][1], matrix[2])
    label = rows.label
    if earlier is not None:
        numbers = with_earlier(loss_fn, earlier, label, slot, rows.live, stride, rows.numbers, FLAGS)
        rows = Rows(rows.row, rows.live, rows.first, label, numbers)
    stats = streamed_stats(loss_fn, reads, matrix, rows, False, FLAGS, LAYOUT, COLUMNS)
    if ADDS:
        old, logit, weight = merged_parts(loss_fn, partial_stats, slot, rows.live, 1, stride, rows.numbers, FLAGS, 1)
        stats = loss_fn.merge(old, [x[:, None] for x in stats], rows.numbers[2:], FLAGS)
        logit = tl.where(label.column >= 0, label.logit, logit)
        weight = label.weight + weight
        label = Label(tl.zeros_like(label.column), logit, weight, label.wanted, label.bad)
        # Every warp must have read them.
        tl.debug_barrier()
    store_part(partial_stats, stats, label, slot, rows.live, tl.program_id(1), stride)


@triton.jit
def merge_parts(
    loss_fn, reads, writes, earlier, matrix,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64,
    divisor: tl.float64,
    FLAGS: tl.constexpr, MEAN: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The loss of rows from their partial stats, which it reads in the logits' place. PARTS is at least `parts`."""
    DTYPE: tl.constexpr = reads.logits.dtype.element_ty
    count, sizes, parts, classes = matrix
    row = positions(tl.program_id(0), count, (BLOCK + PARTS - 1) // PARTS)
    live = row < count
    slot = row.to(tl.int64)
    numbers = read_numbers((scalar0, scalar1, scalar2, scalar3, scalar4), reads.numbers, DTYPE, slot, live)
    known = read_label(reads, row, sizes, live, classes, DTYPE)
    stop_if(known.bad, BAD_LABEL)
    if earlier is not None:
        numbers = with_earlier(loss_fn, earlier, known, slot, live, count, numbers, FLAGS)
    stats, logit, weight = merged_parts(loss_fn, reads.logits, slot, live, parts, count, numbers, FLAGS, PARTS)
    label = Label(known.column, logit, weight, known.wanted, known.bad)
    finish_rows(loss_fn, reads, writes, stats, label, numbers, slot, live, divisor, FLAGS, MEAN)
