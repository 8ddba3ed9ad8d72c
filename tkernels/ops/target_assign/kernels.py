from tkernels._triton import tl, triton
from tkernels.blocks.checks import stop_if
from tkernels.blocks.matrix import ends, peel
from tkernels.blocks.ragged import checked_span, matched_rows
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import GRID_LIMITS, Gpu, Grid, Problem, ceil_div, clamp, next_power_of_2
from tkernels.launcher.tilings import block_space, config

WIDEST_SLICE = 64


@triton.jit
def fill_value(out, integer_fill, float_fill):
    if out.dtype.element_ty.is_floating():
        fill = tl.full((), float_fill, tl.float64).to(out.dtype.element_ty)
    else:
        fill = tl.full((), integer_fill, tl.int64).to(out.dtype.element_ty)
    return fill


@triton.jit
def assign_matches(
    table,  # [R, P, K]
    matches,  # [N, M], without strides if contiguous
    offsets,  # [N + 1]
    out,  # [N, M, K], contiguous
    weights,  # [N, M], contiguous
    rows,
    period,
    priors,
    integer_fill: tl.int64,
    float_fill: tl.float64,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copy each prior's matched row of WIDTH values, SLICE at a time. Grid: images, by tiles of priors.

    The table's first two strides are in units of VECTOR, which shows the compiler that its rows are aligned.
    """
    PRIORS: tl.constexpr = BLOCK // SLICE
    image = tl.program_id(0).to(tl.int64)
    first_row, owned = checked_span(offsets, image, rows)
    fill = fill_value(out, integer_fill, float_fill)
    # With an odd number of priors an image starts anywhere, so its ragged ends are a part of their own.
    head, body = peel(image * priors, priors, 16)
    for ENDS in tl.static_range(2):
        for tile in range(tl.program_id(1), 1 if ENDS else count_tiles(body, PRIORS), tl.num_programs(1)):
            if ENDS:
                prior = ends(head, body, tl.arange(0, 32))
                at = image * priors + prior
                mask = prior < priors
            else:
                lane = positions(tile, priors, PRIORS)
                prior = head + lane
                at = (image * priors + 15) // 16 * 16 + lane
                mask = lane < body
            if len(matches) == 1:
                match = tl.load(matches[0] + at, mask).to(tl.int64)
            else:
                match = tl.load(matches[0] + image * matches[1] + prior.to(tl.int64) * matches[2], mask)
                match = match.to(tl.int64)
            row, found, bad = matched_rows(match, mask, first_row, owned)
            stop_if(bad, "tkernels: a match is past its image's rows")
            tl.store(weights + at, found.to(tl.float32), mask)

            source = (row * table[1] + (prior % period).to(tl.int64) * table[2]) * VECTOR
            for start in range(0, WIDTH, SLICE):
                k = (start + tl.arange(0, SLICE))[None, :]
                address = table[0] + source[:, None] + k.to(tl.int64) * table[3]
                value = tl.load(address, found[:, None] & (k < WIDTH), other=fill)
                tl.store(out + at[:, None] * WIDTH + k, value, mask[:, None] & (k < WIDTH))


@triton.jit
def assign_negatives(
    negatives,  # [entries]
    offsets,  # [N + 1]
    out,  # [N, M, K], contiguous
    weights,  # [N, M], contiguous
    entries,
    priors,
    integer_fill: tl.int64,
    float_fill: tl.float64,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Give the listed priors the mismatch value and weight 1. Grid: images, by tiles of their entries.

    A repeated index stores the same values twice.
    """
    ENTRIES: tl.constexpr = BLOCK // SLICE
    image = tl.program_id(0).to(tl.int64)
    first, listed = checked_span(offsets, image, entries)
    fill = fill_value(out, integer_fill, float_fill)
    for tile in range(tl.program_id(1), count_tiles(listed, ENTRIES), tl.num_programs(1)):
        entry = positions(tile, listed, ENTRIES)
        mask = entry < listed
        index = tl.load(negatives[0] + (first + entry) * negatives[1], mask).to(tl.int64)
        at = image * priors + index
        exists = mask & (index >= 0) & (index < priors)
        stop_if(mask & ~exists, "tkernels: a negative index is outside the priors")
        tl.store(weights + at, 1.0, exists)
        for start in range(0, WIDTH, SLICE):
            k = (start + tl.arange(0, SLICE))[None, :]
            tl.store(out + at[:, None] * WIDTH + k, fill, exists[:, None] & (k < WIDTH))


def slice_width(width: int) -> int:
    return min(next_power_of_2(width), WIDEST_SLICE)


def _image_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    """For a problem of shape (images, items per image, values per item)."""
    images, items, width = problem.shape
    return images, clamp(ceil_div(items * slice_width(width), config.kwargs["BLOCK"]), 1, GRID_LIMITS[1])


def _match_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """Four priors a thread at the widths of labels and boxes, so that matches and weights move in vectors."""
    return config(4, BLOCK=clamp(512 * slice_width(problem.shape[2]), 1024, 2048))


MATCHES = Kernel(
    assign_matches,
    Tiling(block_space(1024, 2048, 4096), _match_block, _image_grid),
    sparse=lambda launch: {"table": launch["out"].numel()},
)
NEGATIVES = Kernel(
    assign_negatives,
    Tiling(block_space(256, 512, 1024), lambda problem, gpu: config(4, BLOCK=512), _image_grid),
    sparse=lambda launch: {"out": launch["entries"] * launch["WIDTH"], "weights": launch["entries"]},
)
