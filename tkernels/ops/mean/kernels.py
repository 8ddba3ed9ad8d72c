import triton
import triton.language as tl

from tkernels.blocks.matrix import body_tile, ends_tile, own_rows
from tkernels.blocks.numerics import divide, wide_scalar, widen
from tkernels.blocks.strided import addresses, count_tiles, times
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.schedules import MATRIX


@triton.jit
def row_means(
    values,
    means,
    upstream,
    grads,
    rows,
    columns,
    scale: tl.float64,
    divisor: tl.float64,
    VECTOR: tl.constexpr,
    PEEL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sum each row of `values`, fill each row of `grads` with its slope, or both if they share a layout.

    Programs that share their rows leave undivided sums, one whole `means` after another.
    """
    row, live, first = own_rows(rows, ROWS)
    if grads is not None:
        slope = times(tl.broadcast_to(wide_scalar(scale, grads), (ROWS,)), upstream, row, rows[1], live)
        slope = divide(slope, divisor).to(grads.dtype.element_ty)[:, None]
    if values is not None:
        # Lanes add up separately and meet once, after the loop.
        sums = tl.broadcast_to(wide_scalar(0, values), (ROWS, COLUMNS))

    for tile in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        offset, _column, mask = body_tile(first, live, columns, tile, COLUMNS, VECTOR, PEEL)
        if values is not None:
            sums += widen(tl.load(values + offset, mask, other=0.0))
        if grads is not None:
            tl.store(grads + offset, slope, mask)

    if PEEL:
        end_offset, _end_column, end_mask = ends_tile(first, live, columns, VECTOR)
        if grads is not None:
            tl.store(grads + end_offset, slope, end_mask)
    if values is not None:
        total = tl.sum(sums, axis=1)
        if PEEL:
            total += tl.sum(widen(tl.load(values + end_offset, end_mask, other=0.0)), axis=1)
        if tl.num_programs(1) == 1:
            total = divide(total, divisor)
        tl.store(addresses(means, row, rows[1]) + tl.program_id(1).to(tl.int64) * rows[0], total, live)


ROW_MEANS = Kernel(row_means, MATRIX)
