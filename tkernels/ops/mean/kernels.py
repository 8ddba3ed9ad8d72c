from tkernels._triton import tl, triton
from tkernels.blocks.matrix import body_tile, ends_tile, own_rows
from tkernels.blocks.numerics import acc_scalar, divide, upcast
from tkernels.blocks.strided import addresses, count_tiles, times
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.tilings import MATRIX


@triton.jit
def fold(tile, VECTOR: tl.constexpr, ACCESS: tl.constexpr):
    """Add up columns that lie in one thread. The registers that this saves keep all its loads in flight."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    if ACCESS == "column_major":
        PARTS: tl.constexpr = 4 if VECTOR <= 4 else 2
        folded = tl.sum(tile.reshape(ROWS, PARTS, COLUMNS // PARTS), axis=1)
    else:
        RUN: tl.constexpr = VECTOR if VECTOR < COLUMNS else COLUMNS
        folded = tl.sum(tile.reshape(ROWS, COLUMNS // RUN, RUN), axis=2)
    return folded


@triton.jit
def row_means(
    values,
    means,
    grad_output,
    grads,
    rows,
    columns,
    scale: tl.float64,
    divisor: tl.float64,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sum each row of `values`, fill each row of `grads` with its gradient, or both if they share a layout.

    Programs that share their rows leave undivided sums, one whole `means` after another.
    """
    row, live, first = own_rows(rows, ROWS)
    if grads is not None:
        grad = times(tl.broadcast_to(acc_scalar(scale, grads), (ROWS,)), grad_output, row, rows[1], live)
        grad = divide(grad, divisor).to(grads.dtype.element_ty)[:, None]
    if values is not None:
        # Threads add up separately and meet once, after the loop.
        sums = fold(tl.broadcast_to(acc_scalar(0, values), (ROWS, COLUMNS)), VECTOR, ACCESS)

    for tile in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        offset, _column, mask = body_tile(first, live, columns, tile, COLUMNS, VECTOR, ACCESS)
        if values is not None:
            sums += fold(upcast(tl.load(values + offset, mask, other=0.0)), VECTOR, ACCESS)
        if grads is not None:
            tl.store(grads + offset, grad, mask)

    if ACCESS == "peeled":
        end_offset, _end_column, end_mask = ends_tile(first, live, columns, VECTOR)
        if grads is not None:
            tl.store(grads + end_offset, grad, end_mask)
    if values is not None:
        total = tl.sum(sums, axis=1)
        if ACCESS == "peeled":
            total += tl.sum(upcast(tl.load(values + end_offset, end_mask, other=0.0)), axis=1)
        if tl.num_programs(1) == 1:
            total = divide(total, divisor)
        tl.store(addresses(means, row, rows[1]) + tl.program_id(1).to(tl.int64) * rows[0], total, live)


ROW_MEANS = Kernel(row_means, MATRIX)
