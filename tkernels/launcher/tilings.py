"""Tilings that several kernels share. The heuristics follow from the compiled code, and are not tuned."""

from tkernels._triton import triton
from tkernels.launcher.kernel import Tiling
from tkernels.launcher.plan import GRID_LIMITS, Gpu, Grid, Problem, ceil_div, clamp, next_power_of_2

WARP = 32
# A warp has 64 threads on AMD's GPUs, and a program at most 1024.
MAX_WARPS = 16
SMALLEST_BLOCK = 1024
# Enough programs to refill every multiprocessor a few times, so that the last wave is a small share.
PROGRAMS_PER_MULTIPROCESSOR = 16
# Below this, a second launch costs more than it saves.
ONE_PROGRAM_LIMIT = 8192
# A split row leaves one partial sum per program; this keeps them to a few percent of the traffic.
SHORTEST_SPLIT = 128
TILE = 4096


def config(num_warps: int, **constants: int) -> triton.Config:
    return triton.Config(constants, num_warps=num_warps, num_stages=1)


def block_space(*blocks: int) -> list[triton.Config]:
    """Each block size with the warp counts that give a thread 2 to 32 elements."""
    return [
        config(warps, BLOCK=block)
        for block in blocks
        for warps in (1, 2, 4, 8, 16)
        if 2 <= block // (warps * WARP) <= 32
    ]


def block_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    return (ceil_div(problem.shape[0], config.kwargs["BLOCK"]),)


def _streaming_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """Sixteen elements a thread make even one-byte accesses 128 bits wide. Small work gets one program."""
    (count,) = problem.shape
    itemsize, variant = problem.dtype.itemsize, problem.variant
    if itemsize == 8 and not variant.gradient:
        # With eight, some float64 forwards spill.
        per_thread = 4
    else:
        # With sixteen, a float32 gradient pass would take 64 registers.
        per_thread = 8 if variant.register_pressure != "low" or (variant.gradient and itemsize >= 4) else 16
    warps = 8 if count >= 4096 * PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors else 4
    if count <= MAX_WARPS * WARP * per_thread:
        warps = max(next_power_of_2(count) // (WARP * per_thread), 4)
    warps = max(warps, SMALLEST_BLOCK // (WARP * per_thread))
    return config(warps, BLOCK=warps * WARP * per_thread)


def _matrix_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """A tile that is long on the axis that is fastest in memory, and no larger than it need be."""
    rows, columns = problem.bucket
    if problem.variant.direction == "row_major" and columns <= 32:
        # In a tile of short rows each thread holds the state of many, and a full one doubles the registers.
        return config(4, ROWS=TILE // 4 // max(columns, 4), COLUMNS=max(columns, 4))
    width = columns
    if problem.variant.direction == "column_major":
        # An unsplit problem gets all its parallelism from the rows, so each program takes few.
        width = min(columns, TILE // (16 if problem.variant.unsplit else 128))
    width = clamp(max(width, TILE // rows), 4, TILE)
    return config(8, ROWS=TILE // width, COLUMNS=width)


def _matrix_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    """Tiles of rows, and the number of programs that share each, when there are too few to fill the GPU."""
    rows, columns = problem.shape
    row_tiles = ceil_div(rows, config.kwargs["ROWS"])
    if rows * columns == 0:
        return 0, 1
    if problem.variant.unsplit or rows * columns <= ONE_PROGRAM_LIMIT:
        return row_tiles, 1
    wanted = ceil_div(PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, row_tiles)
    possible = ceil_div(columns, max(config.kwargs["COLUMNS"], SHORTEST_SPLIT))
    return row_tiles, min(wanted, possible, GRID_LIMITS[1])


# For a problem of shape (elements,), visited with `blocks.flat`.
STREAMING = Tiling(block_space(SMALLEST_BLOCK, 2048, 4096, 8192), _streaming_block, block_grid)

# For a problem of shape (rows, columns), visited with `blocks.matrix`.
MATRIX = Tiling(
    [
        config(warps, ROWS=tile >> log_width, COLUMNS=1 << log_width)
        for tile, warps in ((TILE // 4, 4), (TILE, 4), (TILE, 8))
        for log_width in range(2, tile.bit_length())
    ],
    _matrix_tile,
    _matrix_grid,
)
