"""Cover a `launcher.layout.Matrix` in tiles. Grid axis 0 picks the rows; axis 1 shares out their columns.

`rows` and `columns` are each (count, sizes, strides). Where rows are contiguous but start anywhere, as with
50257 classes, PEEL sets each row's ragged ends apart so that its body moves in aligned 128-bit accesses.
"""

import triton
import triton.language as tl

from tkernels.blocks.strided import offsets, positions


@triton.jit
def own_rows(rows, ROWS: tl.constexpr):
    """This program's rows: their positions, which of them exist, and the offset of their first elements."""
    row = positions(tl.program_id(0), rows[0], ROWS)
    return row, row < rows[0], offsets(row, rows[1], rows[2])


@triton.jit
def peel(first, length, ALIGN: tl.constexpr):
    """Lengths of the unaligned head, and of the aligned body, of a run that starts at offset `first`."""
    head = tl.minimum((-first & (ALIGN - 1)).to(tl.int32), length)
    return head, (length - head) // ALIGN * ALIGN


@triton.jit
def ends(head, body, lane):
    """Positions in a peeled run for lanes 0, 1, ...: its head, then whatever follows its body."""
    return tl.where(lane < head, lane, lane + body)


@triton.jit
def body_tile(first, live, columns, tile, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, PEEL: tl.constexpr):
    """Offsets, column numbers and mask of one [ROWS, COLUMNS] tile."""
    lane = positions(tile, columns[0], COLUMNS)[None, :]
    if PEEL:
        head, body = peel(first[:, None], columns[0], VECTOR[1])
        column = head + lane
        offset = (first[:, None] + head) + lane
        mask = live[:, None] & (lane < body)
    else:
        column = lane
        offset = first[:, None] + offsets(lane, columns[1], columns[2])
        mask = live[:, None] & (lane < columns[0])
    # Triton learns only multiples of 16 from a launch; the host knows more.
    DOWN: tl.constexpr = VECTOR[0] if first.shape[0] > VECTOR[0] else first.shape[0]
    ACROSS: tl.constexpr = VECTOR[1] if VECTOR[1] < COLUMNS else COLUMNS
    offset = tl.max_contiguous(tl.multiple_of(offset, [DOWN, ACROSS]), [DOWN, ACROSS])
    return offset, column, tl.max_constancy(mask, [DOWN, ACROSS])


@triton.jit
def ends_tile(first, live, columns, VECTOR: tl.constexpr):
    """The same for the ragged ends that PEEL leaves. Of the programs that share rows, the first has them."""
    head, body = peel(first[:, None], columns[0], VECTOR[1])
    column = ends(head, body, tl.arange(0, 2 * VECTOR[1])[None, :])
    mask = live[:, None] & (column < columns[0]) & (tl.program_id(1) == 0)
    return first[:, None] + column, column, mask
