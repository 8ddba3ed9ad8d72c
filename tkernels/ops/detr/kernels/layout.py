"""Reach a problem's tensors with one binary, whatever their sizes and strides are.

Triton compiles again when an integer turns into 1 or into a multiple of 16, or a pointer changes its alignment. The
counts of boxes and of denoising queries do that to sizes, strides and slices from one batch to the next.
`do_not_specialize` stops it for an argument, but not inside a tuple, so integers in records travel `opaque`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.layout import Ints, Operand
from tkernels.launcher.plan import Gpu, Grid, Problem, ceil_div


def opaque(numbers: Iterable[int]) -> Ints:
    """Odd and above 1, so that all look alike to Triton. A kernel reads each with `plain`."""
    return tuple([2 * number + 3 for number in numbers])


@triton.jit
def plain(number):
    return (number >> 1) - 1


class Layout(NamedTuple):
    """The sizes and strides of a batch's predictions, all `opaque`."""

    problems: Ints  # (..., N)
    queries: int
    classes: int
    logit_strides: Ints  # of [..., N, Q, C]
    box_strides: Ints  # of [..., N, Q, 4]


class Truth(NamedTuple):
    """A `GroundTruth` as operands. `rows` is `opaque`."""

    boxes: Operand  # [R, 4]
    labels: Operand  # [R]
    offsets: Operand  # [N + 1]
    rows: int
    end: None = None


class Tile(NamedTuple):
    """A program's queries."""

    problem: tl.tensor
    layer: tl.tensor  # counts through all leading axes
    image: tl.tensor
    is_first: tl.tensor  # of its problem's tiles
    query: tl.tensor  # [QUERIES]
    live: tl.tensor  # [QUERIES]
    position: tl.tensor  # [QUERIES], in a contiguous [..., N, Q]


@triton.jit
def layer_and_image(problem, problems):
    images = plain(problems[len(problems) - 1])
    return (problem // images).to(tl.int64), (problem % images).to(tl.int64)


@triton.jit
def offset_of(position, sizes, strides, AXES: tl.constexpr):
    """Of one position among the first AXES axes."""
    offset = tl.zeros((), tl.int64)
    for axis in tl.static_range(AXES - 1, -1, -1):
        offset += (position % plain(sizes[axis])).to(tl.int64) * plain(strides[axis])
        position //= plain(sizes[axis])
    return offset


@triton.jit
def stride_of(strides, AXIS: tl.constexpr):
    return plain(strides[AXIS]).to(tl.int64)


@triton.jit
def own_tile(layout, QUERIES: tl.constexpr):
    queries = plain(layout.queries)
    tiles = count_tiles(queries, QUERIES)
    problem, index = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    query = positions(index, queries, QUERIES)
    layer, image = layer_and_image(problem, layout.problems)
    position = problem.to(tl.int64) * queries + query
    return Tile(problem, layer, image, index == 0, query.to(tl.int64), query < queries, position)


@triton.jit
def query_rows(pointer, strides, layout, tile):
    """Where each of the tile's queries starts in a tensor of [..., N, Q, *], and the stride of its last axis."""
    AXES: tl.constexpr = len(layout.problems)
    first = pointer + offset_of(tile.problem, layout.problems, strides, AXES)
    return first + tile.query * stride_of(strides, AXES), stride_of(strides, len(strides) - 1)


def tiles_of_each_problem(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    """The grid of `own_tile`, for a shape that starts with (problems, queries)."""
    return (problem.shape[0] * ceil_div(problem.shape[1], config.kwargs["QUERIES"]),)
