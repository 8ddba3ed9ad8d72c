"""Describe tensors of any layout to a kernel, so that it reads them in place.

Axes are sorted into memory order and merged wherever all tensors allow. Dense tensors end with one axis of
stride 1, for which Triton compiles the index arithmetic away.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

Ints = tuple[int, ...]
Layout = tuple[Ints, Ints]
# A tensor and its stride along each merged axis. One stride: positions need no unravelling.
# No strides: one value serves every position.
Operand = tuple[Tensor, *Ints]

# A float, or a 0-d tensor if only the device knows it.
Number = float | Tensor

VECTOR_BYTES = 16
# A shorter row would be mostly ragged ends.
SHORTEST_PEELED_ROW = 64


class IterationSpace(NamedTuple):
    """Positions 0 to `total` - 1, which unravel over `sizes`, outermost axis first."""

    total: int
    sizes: Ints
    strides: tuple[Ints, ...]


class Matrix(NamedTuple):
    """A tensor seen as rows and columns, each of them an `IterationSpace` with the tensor's strides first.

    `blocks.matrix` says what `access` and `vector` promise.
    """

    rows: IterationSpace
    columns: IterationSpace
    access: Literal["row_major", "column_major", "peeled"]
    vector: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.total, self.columns.total

    @property
    def direction(self) -> str:
        """What a plan goes by. Peeling comes and goes with a row's exact length, which a tuned entry must not."""
        return "column_major" if self.access == "column_major" else "row_major"

    @property
    def arguments(self) -> dict[str, object]:
        """What a kernel passes on to the functions of `blocks.matrix`."""
        return {
            "rows": (self.rows.total, self.rows.sizes, self.rows.strides[0]),
            "columns": (self.columns.total, self.columns.sizes, self.columns.strides[0]),
            "VECTOR": self.vector,
            "ACCESS": self.access,
        }


def footprint(tensor: Tensor) -> int:
    """The bytes that a tensor's elements occupy. An expanded axis counts once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.itemsize


@functools.lru_cache(maxsize=256)
def contiguous(shape: Ints) -> Tensor:
    """Only a layout, for a walk in the order of the axes, or for a kernel that wants an index and no memory."""
    return torch.empty(shape, device="meta")


@overload
def operand(tensor: Tensor) -> Operand: ...
@overload
def operand(tensor: Tensor | None) -> Operand | None: ...
def operand(tensor: Tensor | None) -> Operand | None:
    """A tensor with its own strides, for a kernel that indexes it by axis."""
    return None if tensor is None else (tensor, *tensor.stride())


def scalar(number: Number | None) -> tuple[float, Tensor | None]:
    """A number as a kernel takes it: a float, and a pointer that replaces it. `blocks.numerics.given` reads them."""
    return (0.0, number) if isinstance(number, Tensor) else (number or 0.0, None)


def flatten(primary: Tensor, *others: Tensor | None, skip: Ints = ()) -> tuple[IterationSpace, list[Operand | None]]:
    """Walk `primary` in memory order, with `others` broadcast to it. If it is dense, position equals offset.

    A tensor with more axes than `primary` is taken at index 0 of its axes `skip`.
    """
    iteration_space = _iterate((primary.shape, primary.stride()), _layouts(others), skip)
    return iteration_space, _operands(iteration_space, others)


def as_matrix(primary: Tensor, dims: Ints, *per_row: Tensor | None) -> tuple[Matrix, list[Operand | None]]:
    """See the axes `dims` of `primary` as columns and the rest as rows.

    A tensor in `per_row` broadcasts to the rows' shape, or has `primary`'s rank and is taken at column 0.
    """
    matrix = _matrix((primary.shape, primary.stride()), primary.itemsize, dims, _layouts(per_row))
    return matrix, _operands(matrix.rows, per_row)


def _layouts(tensors: Sequence[Tensor | None]) -> tuple[Layout | None, ...]:
    return tuple([None if tensor is None else (tensor.shape, tensor.stride()) for tensor in tensors])


def _operands(iteration_space: IterationSpace, tensors: Sequence[Tensor | None]) -> list[Operand | None]:
    pairs = zip(tensors, iteration_space.strides[1:], strict=True)
    return [None if tensor is None else (tensor, *strides) for tensor, strides in pairs]


@functools.lru_cache(maxsize=4096)
def _iterate(primary: Layout, others: tuple[Layout | None, ...], skip: Ints) -> IterationSpace:
    shape, primary_strides = primary
    by_tensor = [primary_strides, *(_broadcast_strides(other, len(shape), skip) for other in others)]
    axes = [(size, steps) for size, *steps in zip(shape, *by_tensor, strict=True) if size != 1]
    # An expanded axis goes outermost, which keeps neighbouring lanes on neighbouring addresses.
    axes.sort(key=lambda axis: axis[1][0] or math.inf, reverse=True)
    merged: list[tuple[int, list[int]]] = []
    for size, steps in axes:
        if merged and merged[-1][1] == [size * step for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    merged = merged or [(1, [0] * len(by_tensor))]
    first, *rest = zip(*(steps for _, steps in merged), strict=True)
    sizes = tuple(size for size, _ in merged)
    return IterationSpace(math.prod(shape), sizes, (first, *(_fewest(strides, sizes) for strides in rest)))


def _fewest(strides: Ints, sizes: Ints) -> Ints:
    """A dense tensor keeps its wide accesses even where another one's broadcast has kept the axes apart."""
    if not any(strides):
        return ()
    evenly_spaced = all(
        outer == size * inner for outer, size, inner in zip(strides, sizes[1:], strides[1:], strict=False)
    )
    return strides[-1:] if evenly_spaced else strides


def _broadcast_strides(layout: Layout | None, rank: int, skip: Ints) -> Ints:
    layout = layout or ((), ())
    shape, strides = _without(layout, skip) if len(layout[0]) > rank else layout
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(own)) + own


@functools.lru_cache(maxsize=4096)
def _matrix(primary: Layout, itemsize: int, dims: Ints, per_row: tuple[Layout | None, ...]) -> Matrix:
    kept = tuple(dim for dim in range(len(primary[0])) if dim not in dims)
    rows, columns = _iterate(_without(primary, dims), per_row, dims), _iterate(_without(primary, kept), (), ())
    row_strides, column_strides = rows.strides[0], columns.strides[0]
    lanes = VECTOR_BYTES // itemsize

    if (row_strides[-1] or math.inf) < (column_strides[-1] or math.inf):
        width = math.gcd(lanes, rows.sizes[-1], *row_strides[:-1], *column_strides)
        return Matrix(rows, columns, "column_major", width if row_strides[-1] == 1 else 1)
    width = math.gcd(lanes, columns.sizes[-1], *column_strides[:-1], *row_strides)
    if column_strides == (1,) and width < lanes and columns.total >= SHORTEST_PEELED_ROW:
        return Matrix(rows, columns, "peeled", lanes)
    return Matrix(rows, columns, "row_major", width if column_strides[-1] == 1 else 1)


def _without(layout: Layout, dims: Ints) -> Layout:
    shape, strides = (tuple(value for dim, value in enumerate(values) if dim not in dims) for values in layout)
    return shape, strides
