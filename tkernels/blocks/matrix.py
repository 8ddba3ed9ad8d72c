"""Cover a `launcher.layout.Matrix` in tiles. Grid axis 0 picks the rows; axis 1 shares out their columns.

`rows` and `columns` are each (count, sizes, strides). ACCESS says which way memory runs, in aligned vectors of
VECTOR elements: "row_major" along a row, or "column_major" down a column. "peeled" is along rows that start anywhere,
as with 50257 classes: their ragged ends are set apart, so that their bodies still move 128 bits at a time.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.strided import offsets, positions


@triton.jit
def tile_rows(rows, tile, ROWS: tl.constexpr):
    """The rows' positions, which of them exist, and the offset of their first elements."""
    row = positions(tile, rows[0], ROWS)
    return row, row < rows[0], offsets(row, rows[1], rows[2])


@triton.jit
def own_rows(rows, ROWS: tl.constexpr):
    return tile_rows(rows, tl.program_id(0), ROWS)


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
def body_tile(first, live, columns, tile, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, ACCESS: tl.constexpr):
    """Offsets, column numbers and mask of one [ROWS, COLUMNS] tile."""
    lane = positions(tile, columns[0], COLUMNS)[None, :]
    if ACCESS == "peeled":
        head, body = peel(first[:, None], columns[0], VECTOR)
        column = head + lane
        offset = (first[:, None] + head) + lane
        mask = live[:, None] & (lane < body)
    else:
        column = lane
        offset = first[:, None] + offsets(lane, columns[1], columns[2])
        mask = live[:, None] & (lane < columns[0])

    # Triton learns only multiples of 16 from a launch; the host knows more.
    SIDE: tl.constexpr = first.shape[0] if ACCESS == "column_major" else COLUMNS
    RUN: tl.constexpr = VECTOR if VECTOR < SIDE else SIDE
    if ACCESS == "column_major":
        # Threads go along the more contiguous axis, or the last in a tie. Claiming 2 breaks the tie, and the
        # alignment and the mask still hold the access to RUN elements.
        offset = tl.max_contiguous(tl.multiple_of(offset, [RUN, 1]), [RUN if RUN > 1 else 2, 1])
        mask = tl.max_constancy(mask, [RUN, 1])
    else:
        offset = tl.max_contiguous(tl.multiple_of(offset, [1, RUN]), [1, RUN])
        mask = tl.max_constancy(mask, [1, RUN])
    return offset, column, mask


@triton.jit
def ends_tile(first, live, columns, VECTOR: tl.constexpr):
    """The same for the ragged ends of peeled rows. Of the programs that share rows, the first has them."""
    head, body = peel(first[:, None], columns[0], VECTOR)
    column = ends(head, body, tl.arange(0, 2 * VECTOR)[None, :])
    mask = live[:, None] & (column < columns[0]) & (tl.program_id(1) == 0)
    return first[:, None] + column, column, mask
