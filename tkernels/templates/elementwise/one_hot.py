"""Class labels as a one-hot target that is never stored."""

from typing import Any, NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.strided import count_tiles, load, offsets, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.tilings import block_space, config

# Programs that count labels. Each reader adds up their counts from one cache line, which saves a launch.
COUNTERS = tl.constexpr(32)
# What a row says to a lane, if not which lane has its class.
ELSEWHERE, IGNORED, BAD = tl.constexpr(-1), tl.constexpr(-2), tl.constexpr(-3)


class Labels(NamedTuple):
    """The `column_strides` turn a position into its class. `counts` are those of `count_rows`."""

    column_strides: Any
    classes: Any
    ignore_index: Any
    counts: Any
    end: None = None


@triton.jit
def lane_of_label(label, labels, lane_of_class_0, LANES: tl.constexpr):
    """Background points just before its row, where none of the row's lanes is."""
    lane = label.to(lane_of_class_0.dtype) + lane_of_class_0
    lane = tl.where((lane >= 0) & (lane < LANES), lane.to(tl.int32), ELSEWHERE)
    lane = tl.where((label >= -1) & (label < labels.classes), lane, BAD)
    if labels.ignore_index is not None:
        lane = tl.where(label == labels.ignore_index, IGNORED, lane)
    return lane


@triton.jit
def lanes_by_row(operand, labels, start, iteration_space, LANES: tl.constexpr, MIN_CLASSES: tl.constexpr):
    """Where a row's classes are neighbours, each label is read and decoded once, and then shared among its lanes."""
    ROWS: tl.constexpr = 2 * LANES // MIN_CLASSES if MIN_CLASSES < LANES else 2
    column = start % labels.classes
    row = tl.arange(0, ROWS)
    # With rows cut to LANES, each lane is in the same row, and the numbers stay small.
    length = tl.minimum(labels.classes, LANES).to(tl.int32)
    passed = length - tl.minimum(labels.classes - column, LANES).to(tl.int32)
    row_start = tl.where(row == 0, -column, row * length - passed)
    label = load(
        operand, start + row_start, iteration_space[1], row_start < tl.minimum(iteration_space[0] - start, LANES)
    ).to(tl.int64)
    by_row = lane_of_label(label, labels, row_start, LANES)
    # So small, that one multiplication divides them.
    inverse = tl.full((LANES,), 0xFFFFFFFF, tl.uint32) // length.to(tl.uint32) + 1
    return tl.gather(by_row, tl.umulhi((tl.arange(0, LANES) + passed).to(tl.uint32), inverse).to(tl.int32), 0)


@triton.jit
def read_one_hot(operand, labels, start, position, iteration_space, mask, MIN_CLASSES: tl.constexpr):
    """Each position's target, whether it counts, and whether its label is bad."""
    LANES: tl.constexpr = position.shape[0]
    lane = tl.arange(0, LANES)
    if MIN_CLASSES:
        found = lanes_by_row(operand, labels, start, iteration_space, LANES, MIN_CLASSES)
    else:
        label = load(operand, position, iteration_space[1], mask).to(tl.int64)
        found = lane_of_label(label, labels, lane - offsets(position, iteration_space[1], labels.column_strides), LANES)
    return (found == lane).to(tl.float32), mask & (found != IGNORED), found == BAD


@triton.jit
def count_rows(labels, counts, count, sizes, ignore_index, BLOCK: tl.constexpr):
    found = tl.zeros((BLOCK,), tl.int32)
    for tile in range(tl.program_id(0), count_tiles(count, BLOCK), COUNTERS):
        row = positions(tile, count, BLOCK)
        found += ((row < count) & (load(labels, row, sizes, row < count).to(tl.int64) != ignore_index)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found.to(tl.int64)).to(counts.dtype.element_ty))


COUNT_ROWS = Kernel(
    count_rows,
    Tiling(
        block_space(4096),
        heuristic=lambda problem, gpu: config(16, BLOCK=4096),
        grid=lambda problem, config, gpu: (COUNTERS.value if problem.shape[0] else 0,),
    ),
)
