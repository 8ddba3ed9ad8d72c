"""Turn a row of bfloat16 logits into its gradient in one sweep, but for a factor.

bfloat16 has float32's range, so exp(z - shift) can be stored before the row's sum is known. The shift is the label's
logit, and the label's place gets minus the sum of the others. The row's factor goes into the hidden states and their
gradient, which are small.
"""

import triton
import triton.language as tl

from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.matrix import ends_tile
from tkernels.blocks.numerics import at_least, log1p, quotient
from tkernels.blocks.softmax import exp_below
from tkernels.blocks.strided import count_tiles, positions
from tkernels.frames.rows.kernels.tiles import place_to_write, read_factors, read_logits, read_rows, with_few_classes
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.tilings import config


@triton.jit
def store_powers(logits, rows, place, written, shift, others, LAYOUT: tl.constexpr):
    """One tile, after the first `written` columns. It gives the new shift, and the new sum of the others."""
    offset, column, mask = place
    is_read = mask & rows.label.wanted[:, None]
    z, cap_slope = read_logits(logits + offset, is_read, rows.numbers, LAYOUT, "evict_first")
    if LAYOUT.form == "bounded":
        z = tl.where(is_read, z, float("-inf"))
    z = tl.where(column == rows.label.column.to(column.dtype)[:, None], float("-inf"), z)
    powers = exp_below(z, shift)
    share = tl.sum(powers)
    if share > 2.0**60:
        # Only a token whose loss is above 41 comes here.
        higher = tl.max(z)
        shrink, start = exp_below(shift, higher), logits + tl.sum(rows.first)
        tl.debug_barrier()
        for step in range(count_tiles(written, 1024)):
            done = positions(step, written, 1024)
            tl.store(start + done, tl.load(start + done, done < written).to(tl.float32) * shrink, done < written)
        powers = exp_below(z, higher)
        shift, others, share = higher, others * shrink, tl.sum(powers)
    tl.store(logits + offset, powers * cap_slope, mask)
    return shift, others + share


@triton.jit
def one_sweep(
    reads, losses, factors, matrix, n0: tl.float64, n1: tl.float64, divisor: tl.float64,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rows start on 16-byte boundaries, so only their last logits are ragged."""
    matrix = with_few_classes(matrix, LAYOUT)
    rows, classes = read_rows(reads, matrix, (n0, n1, n0, n0, n0), tl.program_id(0), False, LAYOUT, 1), matrix[1][0]
    label = rows.label
    at_label = reads.logits + rows.first + label.column
    logit, cap_slope = read_logits(at_label, label.column >= 0, rows.numbers, LAYOUT, "")
    shift, others = at_least(tl.sum(logit), -3.0e38), tl.zeros((), tl.float32)
    tl.debug_barrier()
    for step in range(count_tiles(classes, COLUMNS)):
        place, written = place_to_write(matrix, rows, step, LAYOUT, COLUMNS), step * COLUMNS
        shift, others = store_powers(reads.logits, rows, place, written, shift, others, LAYOUT)
    if LAYOUT.access == "peeled":
        place, written = ends_tile(rows.first, rows.live, matrix[1], 8), classes // 8 * 8
        shift, others = store_powers(reads.logits, rows, place, written, shift, others, LAYOUT)
    tl.debug_barrier()
    tl.store(at_label, -others * cap_slope + tl.zeros_like(logit), label.column >= 0)

    rest = tl.where(shift == logit, others, others + (exp_below(logit, shift) - 1))
    stop_if(label.bad, BAD_LABEL)
    counts, otherwise = label.column >= 0, 0.0
    loss = tl.where(label.weight == 0, 0.0, shift - logit) + log1p(rest)
    factor = read_factors(reads, matrix, rows, tl.full((), 1, tl.float32), divisor, LAYOUT)[0]
    tl.store(losses + rows.row, tl.where(counts, label.weight * loss, otherwise))
    tl.store(factors + rows.row, tl.where(counts, quotient(label.weight * factor, 1 + rest), otherwise))


ONE_SWEEP = Kernel(
    one_sweep,
    Tiling(
        [config(warps, COLUMNS=columns) for warps, columns in ((4, 2048), (4, 4096), (8, 4096), (8, 8192))],
        lambda problem, gpu: config(4, COLUMNS=4096),
        lambda problem, config, gpu: problem.shape[:1],
    ),
)
