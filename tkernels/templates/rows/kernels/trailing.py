"""The loss and the gradient of long rows, with each logit's second read only a few megabytes after its first.

Number the tiles of all rows in order. A program takes the stats of one tile, and then writes the gradient of an
earlier one, which the L2 cache still holds. For that it waits until all the tiles of that row have arrived.

Programs are numbered by ticket, in the order in which they start. The earlier tile trails by more than a row, so a
program waits only for those that have started, and that wait for nothing before they arrive. So it cannot deadlock.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.matrix import ends_tile
from tkernels.blocks.strided import count_tiles, offsets
from tkernels.templates.rows.kernels.passes import ends_gradient, stream_gradient, with_tile
from tkernels.templates.rows.kernels.records import Label
from tkernels.templates.rows.kernels.tiles import place_to_read, read_factors, read_rows, read_tile
from tkernels.templates.rows.kernels.totals import finish_rows, merged_parts, store_part


@triton.jit
def trail(
    loss_fn, reads, writes, matrix, slots, scale, divisor,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, LAG: tl.constexpr,
):  # fmt: skip
    """`writes.arrived` starts as zeros: a count for each row, and then the next ticket."""
    count = matrix[0][0]
    parts = count_tiles(matrix[1][0], COLUMNS)
    ticket = tl.atomic_add(writes.arrived + count, 1, sem="relaxed")
    if ticket < count * parts:
        arrive(loss_fn, reads, writes, matrix, slots, ticket // parts, ticket % parts, FLAGS, LAYOUT, COLUMNS)
    earlier = ticket - (parts + LAG)
    if earlier >= 0:
        row, part = earlier // parts, earlier % parts
        rows = read_rows(reads, matrix, slots, row, False, LAYOUT, 1)
        while tl.atomic_add(writes.arrived + row, 0, sem="acquire") < parts:
            pass
        slot = offsets(rows.row, matrix[0][1], matrix[2])
        first = rows.live & (part == 0)
        PARTS: tl.constexpr = LAYOUT.max_classes // COLUMNS
        stats, logit, weight = merged_parts(
            loss_fn, writes.partial_stats, slot, rows.live, parts, count, rows.numbers, FLAGS, PARTS
        )
        label = Label(rows.label.column, logit, weight, rows.label.wanted, rows.label.bad)
        saved = finish_rows(loss_fn, reads, writes, stats, label, rows.numbers, slot, first, divisor, FLAGS, "rows")
        # By way of scalars, or the whole tile would be computed in the layout of the partial stats.
        saved = [tl.broadcast_to(tl.sum(value), (1,)) for value in saved]
        factors = read_factors(reads, matrix, rows, scale, divisor, LAYOUT)
        stream_gradient(loss_fn, reads, writes.grads, matrix, rows, part, saved, factors, FLAGS, LAYOUT, COLUMNS)
        if LAYOUT.access == "peeled":
            if part == 0:
                ends_gradient(loss_fn, reads, writes.grads, matrix, rows, saved, factors, FLAGS, LAYOUT)


@triton.jit
def arrive(
    loss_fn, reads, writes, matrix, slots, row, part, FLAGS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = read_rows(reads, matrix, slots, row, True, LAYOUT, 1)
    stop_if(rows.label.bad, BAD_LABEL)
    tile = read_tile(reads, matrix, rows, place_to_read(matrix, rows, part, LAYOUT, COLUMNS), LAYOUT, "evict_last")
    stats = with_tile(loss_fn, loss_fn.empty(1, tile.z.dtype), tile, rows, FLAGS)
    if LAYOUT.access == "peeled":
        if part == 0:
            at_ends = ends_tile(rows.first, rows.label.wanted, matrix[1], LAYOUT.vector)
            stats = with_tile(loss_fn, stats, read_tile(reads, matrix, rows, at_ends, LAYOUT, ""), rows, FLAGS)
    slot = offsets(rows.row, matrix[0][1], matrix[2])
    store_part(writes.partial_stats, stats, rows.label, slot, rows.live, part, matrix[0][0])
    # One thread releases for all, so the others must be done: with their stores, and with the logits.
    tl.debug_barrier()
    tl.atomic_add(writes.arrived + row, 1, sem="release")
