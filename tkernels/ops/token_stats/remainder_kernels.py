"""The classes outside a token's labels as one outcome, for `StatsOptions.remainder`.

Their share cannot come from the whole row's sum less the labels', which cancels where the labels have nearly all of it.
So the pass leaves the labels out, and `saved` is the softmax of the other classes alone. The row kernel's gradient of
a logsumexp is then that of the remainder, and `place_grads` puts the labels right.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import stop_if
from tkernels.blocks.numerics import flushed_exp, log1p, read_numbers
from tkernels.blocks.softmax import absorb, no_logits
from tkernels.blocks.strided import addresses, count_tiles, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.tilings import config
from tkernels.ops.token_stats.kernels import FLAT, IGNORED, at, read_block, read_saved
from tkernels.templates.rows.kernels.tiles import read_logits


@triton.jit
def read_listed(labels, row, step, BLOCK: tl.constexpr):
    """As `read_block`, but the last place, which is the remainder's, does not count."""
    place, slot, exists, label, counts, _ = read_block(labels, row, step, BLOCK)
    return place, slot, exists, label, counts & (place < labels.each - 1)


@triton.jit
def column_at(labels, row, place, first_class, width):
    """Of one token's label in a slice of the classes. Past the last label, it is past the slice."""
    address = addresses(labels.target.first, row, labels.sizes) + place.to(tl.int64) * labels.target.stride
    is_listed = place < labels.each - 1
    column = tl.load(address, is_listed).to(tl.int64) - first_class
    return tl.where(is_listed, tl.minimum(column, width), width)


@triton.jit
def remainder_pass(
    labels, logits, first_class, width, row_labels, saved, scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Adds a slice of one token's classes to `saved`, which the slice from class 0 starts.

    Each lane has a softmax of its own, so that threads meet only at the end. It starts with one logit of the lowest
    value, whose share is 0 beside any other.
    """
    DTYPE: tl.constexpr = saved.dtype.element_ty
    BLOCK: tl.constexpr = 128
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE)
    token = tl.program_id(0)
    row = positions(token, labels.tokens, 1)
    lowest = no_logits(1, DTYPE)[0]
    start, goes_on = saved + 3 * row.to(tl.int64), (row >= 0) & (first_class > 0)
    row_max = tl.where(goes_on, tl.load(start, goes_on), lowest)
    rest = tl.load(start + 1, goes_on, other=0.0)
    passed = tl.zeros((1, BLOCK), tl.int32)
    for step in range(count_tiles(labels.each, BLOCK)):
        place, _, _, label, _, _ = read_block(labels, row, step, BLOCK)
        passed += ((place < labels.each - 1) & (label < first_class)).to(tl.int32)
    cursor = tl.sum(passed)
    listed = column_at(labels, token, cursor, first_class, width)

    maxima = tl.broadcast_to(lowest[:, None], (1, COLUMNS))
    rests = tl.zeros((1, COLUMNS), DTYPE)
    lane = tl.arange(0, COLUMNS)[None, :]
    for step in range(tl.where(tl.load(row_labels + token) == IGNORED, 0, count_tiles(width, COLUMNS))):
        column = positions(step, width, COLUMNS)[None, :]
        first = (step + 0 * listed) * COLUMNS
        z = read_logits(at(logits, row, labels.sizes, column), column < width, numbers, LAYOUT, "")[0]
        while listed < tl.minimum(first + COLUMNS, width):
            z = tl.where(lane == (listed - first).to(tl.int32), float("-inf"), z)
            cursor += 1
            listed = column_at(labels, token, cursor, first_class, width)
        power = flushed_exp(-tl.abs(z - maxima))
        is_higher = z > maxima
        maxima = tl.where(is_higher, z, maxima)
        rests = power + tl.where(is_higher, power * rests, rests)
    row_max, rest = absorb(row_max, rest, maxima, rests)
    tl.store(start, row_max)
    tl.store(start + 1, rest)
    tl.store(start + 2, tl.zeros_like(rest))


@triton.jit
def remainder_gaps(
    labels, picked, saved, row_labels, gaps, scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = saved.dtype.element_ty
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE)
    row = positions(tl.program_id(0), labels.tokens, ROWS)
    live = row < labels.tokens
    others_max, rest = read_saved(saved, row, live)[:2]
    maxima = tl.broadcast_to(others_max[:, None], (ROWS, BLOCK))
    for step in range(count_tiles(labels.each, BLOCK)):
        place, slot, _, label, counts = read_listed(labels, row, step, BLOCK)
        earlier = tl.load(at(labels.target, row, labels.sizes, place - 1), counts & (place > 0), other=-1)
        stop_if(counts & (label == earlier), "tkernels: a token's classes must be distinct")
        maxima = tl.maximum(maxima, read_logits(picked + slot, counts, numbers, LAYOUT, "")[0])
    row_max = tl.max(maxima, 1)
    is_empty = (others_max == no_logits(ROWS, DTYPE)[0]) & (rest == rest)
    remainder = tl.where(is_empty, float("-inf"), (others_max - row_max) + log1p(rest))
    remainder = tl.where(tl.load(row_labels + row, live, other=0) == IGNORED, 0.0, remainder)
    for step in range(count_tiles(labels.each, BLOCK)):
        place, slot, exists, _, counts = read_listed(labels, row, step, BLOCK)
        gap = read_logits(picked + slot, counts, numbers, LAYOUT, "")[0] - row_max[:, None]
        gap = tl.where(counts, gap, float("-inf"))
        tl.store(gaps + slot, tl.where(place == labels.each - 1, remainder[:, None], gap), exists)


@triton.jit
def gap_grads(
    labels, picked, of_gaps, columns, grads_at_labels, scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradient at each label, whose column is -1 if it does not count."""
    DTYPE: tl.constexpr = grads_at_labels.dtype.element_ty
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE)
    row = positions(tl.program_id(0), labels.tokens, ROWS)
    for step in range(count_tiles(labels.each, BLOCK)):
        place, slot, exists, label, counts = read_listed(labels, row, step, BLOCK)
        grad_output = tl.load(at(of_gaps, row, labels.sizes, place), counts, other=0.0).to(DTYPE)
        cap_grad = read_logits(picked + slot, counts, numbers, LAYOUT, "")[1]
        tl.store(grads_at_labels + slot, grad_output * numbers[0] * cap_grad, exists)
        tl.store(columns + slot, tl.where(counts, label, -1), exists)


# For a problem of shape (tokens, classes).
_TILES = [config(1, COLUMNS=256), config(8, COLUMNS=2048)]
_ONE_TOKEN = Tiling(
    _TILES, lambda problem, gpu: _TILES[problem.shape[1] > 2048], lambda problem, config, gpu: (problem.shape[0],)
)
REMAINDER_PASS = Kernel(remainder_pass, _ONE_TOKEN)
REMAINDER_GAPS = Kernel(remainder_gaps, FLAT)
GAP_GRADS = Kernel(gap_grads, FLAT)
