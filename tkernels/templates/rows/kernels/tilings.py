"""How rows are shared out. The heuristics follow from the compiled code, and are not tuned."""

import torch

from tkernels._triton import triton
from tkernels.launcher.kernel import Tiling
from tkernels.launcher.plan import Gpu, Grid, Problem, ceil_div, clamp
from tkernels.launcher.tilings import MATRIX, block_space, config

# Logits that one program streams in about the time of a launch. Up to here, splitting its rows gains nothing.
LONGEST_UNSPLIT = 65536
# Rows of a tile in which threads go down the rows.
COLUMN_MAJOR_ROWS = 128
# Of the longest row that one program's registers hold.
HELD_BYTES = 65536
WIDEST_TILE = 32768


def _tiles(*shapes: tuple[int, int, int]) -> list[triton.Config]:
    return [config(warps, ROWS=rows, COLUMNS=columns) for rows, columns, warps in shapes]


_SHORT = _tiles(
    (256, 4, 4),
    (256, 4, 8),
    (128, 4, 4),
    (128, 8, 4),
    (128, 16, 4),
    (128, 32, 4),
    (64, 16, 4),
    (64, 16, 2),
    (32, 32, 4),
)
_MEDIUM = _tiles((32, 64, 4), (16, 128, 4), (8, 256, 4), (4, 512, 4), (2, 1024, 4), (1, 2048, 4))
_LONG = _tiles((1, 2048, 8), (1, 4096, 4), (1, 4096, 8), (1, 8192, 8), (1, 8192, 16))
_HELD = _tiles((1, 16384, 16), (1, WIDEST_TILE, 16))
# A LAG of 256 tiles leaves a row about 3 microseconds to arrive on an H100.
_TRAILING = [config(warps, ROWS=1, COLUMNS=8192, LAG=lag) for warps, lag in ((4, 256), (4, 512), (8, 256))]


def should_split(shape: tuple[int, int], direction: str, gpu: Gpu) -> bool:
    """Whether one program to a row would leave the GPU idle for long."""
    rows, columns = shape
    together = min(rows, COLUMN_MAJOR_ROWS) if direction == "column_major" else 1
    return 0 < rows < 2 * gpu.multiprocessors * together and columns * together > LONGEST_UNSPLIT


def max_row_per_thread(dtype: torch.dtype, high_pressure: bool) -> int:
    """The most classes that one thread's registers take as a whole row."""
    return (8 if dtype == torch.float64 else 32) // (4 if high_pressure else 1)


def _has_high_pressure(problem: Problem) -> bool:
    """So has any loss when a thread holds parts of several rows, in float64 or beside their earlier stats."""
    variant, columns = problem.variant, problem.bucket[1]
    holds_several = variant.direction == "row_major" and columns <= 512
    is_heavy = variant.unsplit or (problem.dtype == torch.float64 and columns > 32)
    return variant.register_pressure == "high" or (holds_several and is_heavy)


def _small_tile(problem: Problem) -> triton.Config:
    """Eight logits to a thread, four where it holds the state of several rows, and two in float64."""
    width = clamp(problem.bucket[1], 4, 2048)
    is_double = problem.dtype == torch.float64
    if problem.variant.direction != "row_major":
        return config(
            8 if is_double else 4,
            ROWS=COLUMN_MAJOR_ROWS,
            COLUMNS=width if problem.variant.direction == "row_per_thread" else 4,
        )
    # ptxas spills a register or two if that fits one more block on a multiprocessor. These three avoid it.
    if problem.variant.unsplit and width == 2048 and not is_double:
        return config(4, ROWS=1, COLUMNS=1024)
    if problem.variant.unsplit and width == 64 and is_double:
        return config(4, ROWS=4, COLUMNS=32)
    if problem.variant.gradient and width == 128 and is_double:
        return config(4, ROWS=2, COLUMNS=width)
    tile = 512 if is_double else 1024 if width < 2048 else 2048
    return config(8, ROWS=max(tile // width, 1), COLUMNS=min(width, tile))


def _small_tiles(problem: Problem) -> list[triton.Config]:
    """The heuristic's tile, and that with more warps, with twice the lanes, or with both."""
    if not _has_high_pressure(problem):
        return []
    tile = _small_tile(problem)
    rows, columns = tile.kwargs["ROWS"], tile.kwargs["COLUMNS"]
    shapes = (rows, columns), ((1, 2 * columns) if rows == 1 else (2 * rows, columns))
    return _tiles(*[(*shape, warps) for shape in shapes for warps in (tile.num_warps, 2 * tile.num_warps)])


def _streamed_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """Sixteen logits to a thread, or eight where each thread also holds the state of several rows."""
    _, columns = problem.bucket
    width = clamp(columns, 4, 4096)
    if _has_high_pressure(problem):
        return _small_tile(problem)
    if problem.variant.direction == "column_major" and problem.dtype == torch.float64:
        return config(4, ROWS=COLUMN_MAJOR_ROWS, COLUMNS=4)
    if problem.variant.direction != "row_major":
        return config(4, ROWS=COLUMN_MAJOR_ROWS, COLUMNS=width if width <= 32 else 16)
    if 64 < columns <= 256 and problem.dtype != torch.float64 and not problem.variant.gradient:
        # A tile as wide as such a row would spend more on exchanges between its threads than on its logits.
        return config(4, ROWS=128, COLUMNS=16)
    if width == 4096:
        # The bounded loss has registers to spare, and no instruction.
        return config(4 if problem.variant.mode and not problem.variant.gradient else 8, ROWS=1, COLUMNS=width)
    return config(4, ROWS=(1024 if width <= 32 else 2048) // width, COLUMNS=width)


def _backward_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """In float64, sixteen capped logits and their gradients would spill."""
    if (
        problem.variant.direction == "row_major"
        and problem.dtype == torch.float64
        and problem.bucket[1] >= 2048
        and not problem.variant.mode
        and not _has_high_pressure(problem)
    ):
        return config(8, ROWS=1, COLUMNS=2048)
    return _streamed_tile(problem, gpu)


def _is_low_pressure_gradient(problem: Problem) -> bool:
    variant = problem.variant
    return variant.direction == "row_major" and variant.gradient and variant.register_pressure == "low"


def _trailing_tiles(problem: Problem) -> list[triton.Config]:
    is_long = HELD_BYTES < problem.bucket[1] * problem.dtype.itemsize <= 2**22
    return _TRAILING if is_long and _is_low_pressure_gradient(problem) else []


def _is_cheaper_read_twice(problem: Problem) -> bool:
    """A tile that held such a row would spend most on its empty lanes, and on exchanges between its threads.

    The rows in flight are few enough for the cache to serve their second read.
    """
    shortest = {2: 33, 4: 129}.get(problem.dtype.itemsize)
    return shortest is not None and shortest <= problem.shape[1] <= 192


def _held_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """For a gradient, the whole row if registers can hold it. The smaller tiles avoid spills."""
    columns = problem.bucket[1]
    direction, mode, gradient, pressure, _ = problem.variant
    if _has_high_pressure(problem):
        return _small_tile(problem)
    if direction == "row_major" and gradient and _is_cheaper_read_twice(problem):
        return config(2 if problem.dtype.itemsize == 2 and pressure == "low" else 4, ROWS=64, COLUMNS=16)
    if _is_low_pressure_gradient(problem) and not mode and 4096 < columns <= HELD_BYTES // problem.dtype.itemsize:
        return config(16, ROWS=1, COLUMNS=columns)
    if direction == "row_major" and pressure == "medium" and columns >= 4096:
        return config(8, ROWS=1, COLUMNS=2048)
    if direction == "row_per_thread" and gradient and columns == 16 and problem.dtype.itemsize == 2:
        return config(2, ROWS=64, COLUMNS=16)
    if direction == "column_major" and gradient and columns > 32 and problem.dtype != torch.float64:
        return config(4, ROWS=COLUMN_MAJOR_ROWS, COLUMNS=8 if pressure == "low" else 4)
    return _streamed_tile(problem, gpu)


def _row_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    rows, columns = problem.shape
    tile = config.kwargs
    if "LAG" in tile:
        return ((rows + 1) * ceil_div(columns, tile["COLUMNS"]) + tile["LAG"],)
    return (ceil_div(rows, tile["ROWS"]),)


def _merge_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    return (ceil_div(problem.shape[0], ceil_div(config.kwargs["BLOCK"], problem.bucket[1])),)


# Each problem is (rows, classes). A gradient has medium pressure if its loss says so, or if it has the exact cap,
# probabilities or strides of its own.
WHOLE_ROWS = Tiling(_SHORT + _MEDIUM + _LONG + _HELD, _held_tile, _row_grid, _trailing_tiles, _small_tiles)
GRADIENTS = Tiling(_SHORT + _MEDIUM + _LONG, _backward_tile, MATRIX.grid, own_space=_small_tiles)
PARTS = Tiling(_SHORT + _MEDIUM + _LONG, _streamed_tile, MATRIX.grid, own_space=_small_tiles)
MERGE = Tiling(block_space(1024), lambda problem, gpu: config(8, BLOCK=1024), _merge_grid)
