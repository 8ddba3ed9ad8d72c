"""Exact linear assignment by shortest augmenting paths, with one program for each problem.

The smaller side of a problem is its *rows*, which enter one at a time. The larger side is its *columns*, one to a lane.
All state is a few vectors over the lanes, so threads share nothing through memory. A search settles one column a step
and never returns to it, so a problem of r rows takes at most r * (r + 1) / 2 steps, whatever its costs hold.
"""

import torch

from tkernels._triton import tl, triton
from tkernels.blocks.ragged import checked_span
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import Gpu, Problem, ceil_div, next_power_of_2
from tkernels.launcher.tilings import MAX_WARPS, WARP, config
from tkernels.ops.detr import options
from tkernels.ops.detr.kernels.layout import layer_and_image, offset_of, stride_of

FAILED = tl.constexpr(options.FAILED)
INF = tl.constexpr(float("inf"))

# One integer holds a lane and a row, so that one reduction finds both. Its bits are (TAKEN, lane, row).
ROW_BITS = tl.constexpr((options.MAX_QUERIES - 1).bit_length())
ROW_MASK = tl.constexpr(options.MAX_QUERIES - 1)
TAKEN = tl.constexpr(2**30)


@triton.jit
def least(values):
    """The minimum of values without NaN. As ordered integers, float32 takes one `redux` in place of five shuffles."""
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True)
        lowest = tl.min(bits ^ ((bits >> 31) & 0x7FFFFFFF))
        minimum = (lowest ^ ((lowest >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    else:
        minimum = tl.min(values)
    return minimum


@triton.jit
def assign_rows(
    columns,  # [LANES] pointers to the costs of row 0
    exists,  # [LANES]
    row_stride,
    rows,
    DTYPE: tl.constexpr,
):
    """Each lane's row or -1, in the cheapest of the largest matchings, and whether a cost was NaN or -inf.

    `price` is a column's dual. A matched row needs none of its own: it is its cost less its column's price.
    """
    lane = tl.arange(0, exists.shape[0])
    price = tl.zeros(lane.shape, DTYPE)
    # The least key among equally near columns is a free one, which ends the search, and then the lowest.
    key = lane << ROW_BITS
    invalid = tl.zeros(lane.shape, tl.int1)
    for entering in range(rows):
        cost = tl.load(columns + entering * row_stride, exists, other=INF).to(DTYPE)
        invalid |= ~(cost > -INF)

        # Dijkstra's search. `link` holds the last step of a column's shortest path: (previous lane + 1, row).
        distance = tl.full(lane.shape, INF, DTYPE)
        link = tl.zeros(lane.shape, tl.int32)
        unsettled = tl.full(lane.shape, True, tl.int1)
        step = tl.full((), entering, tl.int32)
        path_cost = tl.zeros((), DTYPE)  # up to the row in `cost`
        frontier = tl.zeros((), DTYPE)
        best_swap = tl.zeros((), DTYPE)
        end = tl.full((), -1, tl.int32)
        searching = tl.full((), True, tl.int1)
        while searching:
            through_row = path_cost + (cost - price)
            # A NaN is never closer, so no distance is one.
            closer = unsettled & (through_row < distance)
            distance = tl.where(closer, through_row, distance)
            link = tl.where(closer, step, link)
            shortest = least(tl.where(unsettled, distance, INF))
            searching = tl.abs(shortest) < INF
            if searching:
                frontier = shortest
                found = tl.min(tl.where(unsettled & (distance == shortest), key, 2 * TAKEN - 1))
                nearest = (found & (TAKEN - 1)) >> ROW_BITS
                searching = found >= TAKEN
                if searching:
                    owner = found & ROW_MASK
                    cost = tl.load(columns + owner * row_stride, exists, other=INF).to(DTYPE)
                    path_cost = shortest - least(tl.where(lane == nearest, cost - price, INF))
                    step = ((nearest + 1) << ROW_BITS) | owner
                    unsettled &= lane != nearest
                    # Forbidden pairs may bar every free column. Then the row takes another's place, if that is cheaper.
                    end = tl.where(path_cost < best_swap, nearest, end)
                    best_swap = tl.minimum(path_cost, best_swap)
                else:
                    end = nearest

        price = tl.where(unsettled, price, price - (frontier - distance))
        # Each link leads to a column that was settled earlier, so this walk ends too.
        while end >= 0:
            last_step = tl.max(tl.where(lane == end, link, 0))
            key = tl.where(lane == end, (end << ROW_BITS) | (last_step & ROW_MASK) | TAKEN, key)
            end = (last_step >> ROW_BITS) - 1
    return tl.where(key >= TAKEN, key & ROW_MASK, -1), tl.max(invalid.to(tl.int32)) > 0


@triton.jit
def assign_crowd(cost, box_stride, query_stride, boxes, queries, DTYPE: tl.constexpr, BOXES: tl.constexpr):
    """For more boxes than queries: each lane's box, its query or -1, and whether a cost was NaN or -inf.

    A box that loses among some of the boxes also loses among all. So the winners of a round keep their lanes, and
    the other lanes, which are at least half, take the next boxes.
    """
    box = tl.zeros((BOXES,), tl.int32)
    query = tl.full((BOXES,), -1, tl.int32)
    entered = tl.zeros((), tl.int32)
    failed = tl.full((), False, tl.int1)
    while entered < boxes:
        is_free = (query < 0).to(tl.int32)
        box = tl.where(query < 0, entered + tl.cumsum(is_free) - 1, box)
        entered += tl.sum(is_free)
        query, invalid = assign_rows(cost + box * box_stride, box < boxes, query_stride, queries, DTYPE)
        failed |= invalid
    return box, query, failed


@triton.jit(do_not_specialize=["cost", "rows", "queries"])
def solve_assignments(
    cost,  # [..., N, R, Q], in which the stride of N is 0 if there are offsets
    strides,
    problems,  # (..., N)
    offsets,  # [N + 1], or None if each problem has all R rows
    matches,  # [..., N, Q], contiguous
    rows,
    queries,
    LANES: tl.constexpr,
):
    DTYPE: tl.constexpr = tl.float64 if cost.dtype.element_ty == tl.float64 else tl.float32
    AXES: tl.constexpr = len(problems)
    problem = tl.program_id(0)
    box_stride, query_stride = stride_of(strides, AXES), stride_of(strides, AXES + 1)
    cost += offset_of(problem, problems, strides, AXES)
    boxes = rows
    if offsets is not None:
        first, owned = checked_span(offsets, layer_and_image(problem, problems)[1], rows)
        cost += first * box_stride
        boxes = owned.to(tl.int32)

    matches += problem.to(tl.int64) * queries
    query = tl.arange(0, LANES)
    if boxes <= queries:
        match, failed = assign_rows(cost + query * query_stride, query < queries, box_stride, boxes, DTYPE)
        tl.store(matches + query, tl.where(failed, FAILED, match), query < queries)
    else:
        box, chosen_by, failed = assign_crowd(cost, box_stride, query_stride, boxes, queries, DTYPE, 2 * LANES)
        tl.store(matches + query, tl.where(failed, FAILED, -1), query < queries)
        # Another thread may hold the box that replaces this -1.
        tl.debug_barrier()
        tl.store(matches + chosen_by, box, (chosen_by >= 0) & ~failed)


def lanes_for(queries: int) -> int:
    """They follow from the queries alone, so that no count of boxes needs a new binary."""
    return max(next_power_of_2(queries), WARP)


def _warps(problem: Problem, gpu: Gpu) -> triton.Config:
    """A step is a chain of reductions, which fewer warps finish sooner. A crowd must still fit the registers."""
    warps = ceil_div(lanes_for(problem.shape[1]), 4 * WARP)
    return config(min(2 * warps if problem.dtype == torch.float64 else warps, MAX_WARPS))


# For a problem of shape (problems, queries).
SOLVE_ASSIGNMENTS = Kernel(
    solve_assignments,
    Tiling([config(warps) for warps in (1, 2, 4, 8, 16)], _warps, lambda problem, config, gpu: problem.shape[:1]),
)
