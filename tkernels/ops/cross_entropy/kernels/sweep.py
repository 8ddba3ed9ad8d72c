"""Stream the tiles of long rows through their summaries, with no barrier on the way.

Threads that shared a running peak would meet twice for every tile. So a row that has a program to itself is
split into strands, each of them the logits that one thread loads. They meet once, after the last tile.
"""

import triton
import triton.language as tl

from tkernels.blocks.matrix import peel
from tkernels.blocks.strided import count_tiles
from tkernels.ops.cross_entropy.kernels.access import read_logits, read_masses, tile_to_read
from tkernels.ops.cross_entropy.kernels.formula import no_classes, with_shares, with_tile

# Logits of a tile in one strand. Each strand's new peak costs one more exponential.
STRAND = tl.constexpr(16)


@triton.jit
def by_strand(tile, STRANDS: tl.constexpr, VECTOR: tl.constexpr):
    """One row as [STRANDS, STRAND]. Threads take its vectors in turn, so no value moves."""
    if len(tile.shape) == 2 and STRANDS > 1:
        tile = tile.reshape(STRAND // VECTOR, STRANDS, VECTOR).permute(1, 0, 2).reshape(STRANDS, STRAND)
    return tile


@triton.jit
def summarise_tiles(
    logits,
    probabilities,
    weights,
    row,
    sizes,
    first,
    wanted,
    columns,
    dials,
    HOLDS: tl.constexpr,
    FORM: tl.constexpr,
    SMOOTHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    FEW: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """This program's share of the tiles, from the last one down. A caller that HOLDS tile 0 reads the others again."""
    ROWS: tl.constexpr = row.shape[0]
    DTYPE: tl.constexpr = dials.spread.dtype
    STRANDS: tl.constexpr = COLUMNS // STRAND if ROWS == 1 else 1
    strands, tiles = no_classes(ROWS * STRANDS, DTYPE), count_tiles(columns[0], COLUMNS)
    for step in range(tl.program_id(1), tiles - (1 if HOLDS else 0), tl.num_programs(1)):
        tile = tile_to_read(first, wanted, columns, tiles - 1 - step, COLUMNS, VECTOR, ACCESS, FEW)
        z, _ = read_logits(logits + tile[0], tile[2], dials, FORM, "evict_last" if HOLDS else "")
        masses = read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED)
        if SMOOTHED and probabilities is None:
            # This ties the masses to the threads that hold their logits. A NaN spoils the row either way.
            masses = tl.where(z != z, z, masses)
        strands = with_tile(strands, by_strand(z, STRANDS, VECTOR), by_strand(masses, STRANDS, VECTOR))
    peaks, rests, masses, pulls = [field.reshape(ROWS, STRANDS) for field in strands]
    if probabilities is None and not SMOOTHED:
        masses = tl.zeros((), DTYPE)
    return with_shares(no_classes(ROWS, DTYPE), peaks, rests, masses, pulls)


@triton.jit
def reads_column(column, first, classes, VECTOR: tl.constexpr, ACCESS: tl.constexpr, COLUMNS: tl.constexpr):
    """Whether this program has that column of each row, in its share of the tiles or, as the first, in the ends."""
    head, body = peel(first, classes, VECTOR) if ACCESS == "peeled" else (0, classes)
    lane = column - head
    step = tl.where((lane >= 0) & (lane < body), count_tiles(classes, COLUMNS) - 1 - lane // COLUMNS, 0)
    return step % tl.num_programs(1) == tl.program_id(1)
