"""Take tiles through a loss: into the rows' stats, or out as their gradient.

Threads that shared running stats would meet twice for every tile. So where a row has a program to itself, each thread
keeps the stats of the logits that it loads. They meet once, after the last tile.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.matrix import ends_tile
from tkernels.blocks.strided import count_tiles
from tkernels.templates.rows.kernels.tiles import (
    addresses_in,
    everywhere,
    locate,
    place_to_read,
    place_to_write,
    read_again,
    read_tile,
)

# Logits of a tile in one thread's stats. In a softmax, each new maximum costs one more exponential.
PER_THREAD = tl.constexpr(16)


@triton.jit
def by_thread(values, THREADS: tl.constexpr, VECTOR: tl.constexpr):
    """One row as [THREADS, any]. Threads take its vectors in turn, so no value moves."""
    if len(values.shape) == 2 and THREADS > 1:
        EACH: tl.constexpr = values.shape[1] // THREADS
        values = values.reshape(EACH // VECTOR, THREADS, VECTOR).permute(1, 0, 2).reshape(THREADS, EACH)
    return values


@triton.jit
def with_tile(loss_fn, stats, tile, rows, FLAGS: tl.constexpr):
    numbers = rows.numbers[2:]
    return loss_fn.merge(stats, loss_fn.of_tile(tile, rows.label, numbers, FLAGS), numbers, FLAGS)


@triton.jit
def stats_of_tiles(
    loss_fn, reads, matrix, rows,
    HOLDS: tl.constexpr, AGAIN: tl.constexpr, FLAGS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Of this program's share of the tiles, from the last one down, less tile 0 if the caller HOLDS that."""
    ROWS: tl.constexpr = rows.row.shape[0]
    DTYPE: tl.constexpr = rows.numbers[0].dtype
    EACH: tl.constexpr = PER_THREAD // 2 if LAYOUT.high_pressure else PER_THREAD
    THREADS: tl.constexpr = COLUMNS // EACH if ROWS == 1 else 1
    thread_stats = loss_fn.empty(ROWS * THREADS, DTYPE)
    tiles = count_tiles(matrix[1][0], COLUMNS)
    numbers = rows.numbers[2:]
    for step in range(tl.program_id(1), tiles - (1 if HOLDS else 0), tl.num_programs(1)):
        place = place_to_read(matrix, rows, tiles - 1 - step, LAYOUT, COLUMNS)
        tile = read_tile(reads, matrix, rows, place, LAYOUT, "evict_last" if AGAIN else "")
        of_classes = loss_fn.of_tile(tile, rows.label, numbers, FLAGS)
        of_threads = [by_thread(x, THREADS, LAYOUT.vector) for x in of_classes]
        thread_stats = loss_fn.merge(thread_stats, of_threads, numbers, FLAGS)
    return loss_fn.merge(loss_fn.empty(ROWS, DTYPE), [x.reshape(ROWS, THREADS) for x in thread_stats], numbers, FLAGS)


@triton.jit
def streamed_stats(
    loss_fn, reads, matrix, rows, AGAIN: tl.constexpr, FLAGS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr
):
    """Of this program's whole share of the rows, which it may read AGAIN."""
    stats = stats_of_tiles(loss_fn, reads, matrix, rows, False, AGAIN, FLAGS, LAYOUT, COLUMNS)
    if LAYOUT.access == "peeled":
        at_ends = ends_tile(rows.first, rows.label.wanted, matrix[1], LAYOUT.vector)
        stats = with_tile(loss_fn, stats, read_tile(reads, matrix, rows, at_ends, LAYOUT, ""), rows, FLAGS)
    return stats


@triton.jit
def store_gradient(loss_fn, grads, matrix, rows, tile, on_label, place, saved, factors, FLAGS: tl.constexpr):
    dz = loss_fn.gradient(tile, on_label, rows.label.weight, saved, factors, rows.numbers[2:], FLAGS)
    tl.store(addresses_in(grads, matrix, rows, place), dz * tile.cap_grad, place[2])


@triton.jit
def stream_gradient(
    loss_fn, reads, grads, matrix, rows, step, saved, factors,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, FINDS_LABEL: tl.constexpr = True,
):  # fmt: skip
    source = place_to_read(matrix, rows, step, LAYOUT, COLUMNS)
    tile = read_again(reads, matrix, rows, source, LAYOUT)
    on_label = locate(source[1], rows.label.column, 1) if FINDS_LABEL else everywhere(False, tile)
    place = place_to_write(matrix, rows, step, LAYOUT, COLUMNS)
    store_gradient(loss_fn, grads, matrix, rows, tile, on_label, place, saved, factors, FLAGS)


@triton.jit
def ends_gradient(loss_fn, reads, grads, matrix, rows, saved, factors, FLAGS: tl.constexpr, LAYOUT: tl.constexpr):
    """For the ragged ends of peeled rows."""
    source = ends_tile(rows.first, rows.label.wanted, matrix[1], LAYOUT.vector)
    tile = read_again(reads, matrix, rows, source, LAYOUT)
    on_label = locate(source[1], rows.label.column, 1)
    place = ends_tile(rows.first, rows.live, matrix[1], LAYOUT.vector)
    store_gradient(loss_fn, grads, matrix, rows, tile, on_label, place, saved, factors, FLAGS)
