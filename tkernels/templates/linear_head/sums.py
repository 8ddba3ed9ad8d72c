"""From tiles of logits to the layer's gradients, through sums in float32. Each element is rounded once."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.reduction import chained
from tkernels.templates.linear_head.call import Call
from tkernels.templates.linear_head.layer import LayerGrads, Span, whole
from tkernels.templates.linear_head.plan import Tiling, cover, length, parts
from tkernels.templates.linear_head.scorer import Tile
from tkernels.templates.linear_head.tiles import Tiles, add_matmul
from tkernels.templates.rows import sharding

# Rows of sums that are copied out of the way, so that the rest can be narrowed in place.
FIRST_ROWS = 64
# What the largest number of a row becomes, in a float16 gradient that waits for its factor.
FLOAT16_TOP = 2.0**14


def borrow(owner: Tensor, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    """`count` elements that start `offset` bytes into a contiguous tensor."""
    if count == 0:
        return owner.new_empty(0, dtype=dtype)
    return owner.view(-1).view(torch.uint8)[offset : offset + count * dtype.itemsize].view(dtype)


class Sums:
    """For the first `count` rows of `grad`. The first `own` lie in its bytes, twice as far in as their results."""

    def __init__(self, grad: Tensor, count: int, own: int, is_direct: bool) -> None:
        dtype = acc_dtype(grad.dtype)
        width = grad.shape[1]
        self._grad = grad
        self._is_direct = is_direct or grad.dtype == dtype
        if self._is_direct:
            self._pieces = [grad[:count]]
        else:
            self._pieces = [borrow(grad, 0, own * width, dtype).view(own, width)]
            self._pieces.append(grad.new_empty((count - own, width), dtype=dtype))

    def add(self, start: int, left: Tensor, right: Tensor, first: bool) -> None:
        """Row i of left @ right belongs to row `start` + i. Any that lie outside the sums are left out."""
        for piece in self._pieces:
            low = max(start, 0)
            high = min(start + len(left), len(piece))
            if low < high:
                add_matmul(piece[low:high], left[low - start : high - start], right, first)
            start -= len(piece)

    def settle(self, call: Call, factor: Tensor | None) -> None:
        def write(sums: Tensor, start: int) -> None:
            call.steps.copy_rows(whole(sums), Span(self._grad, slice(start, start + len(sums))), factor)

        own, *beside = self._pieces
        self._pieces = []
        if self._is_direct:
            return None if factor is None else write(own, 0)
        # Each launch doubles what is done, and so writes only bytes that earlier ones have read.
        done = min(-(-len(own) // 8), FIRST_ROWS)
        write(own[:done].clone(), 0)
        while done < len(own):
            write(own[done : 2 * done], done)
            done *= 2
        write(beside[0], len(own))


class HeadSums:
    """For some classes of the weight and the bias. If `is_direct`, each gets one matmul, which writes its gradient."""

    def __init__(self, grads: LayerGrads, classes: slice, own: int, is_direct: bool = False) -> None:
        self._start = classes.start
        count = length(classes)
        self._weight = None if grads.weight is None else Sums(grads.weight[self._start :], count, own, is_direct)
        self._bias = None if grads.bias is None else Sums(grads.bias[self._start :, None], count, 0, is_direct)

    def add(self, grads: Tensor, classes: slice, states: Tensor, factors: Tensor | None, first: bool) -> None:
        """`factors` are those that the `states` have taken from the tile's rows."""
        if self._weight is not None:
            self._weight.add(classes.start - self._start, grads.T, states, first)
        if self._bias is not None:
            # The bias is the weight of one more input, which is 1.
            ones = grads.new_ones(len(grads)) if factors is None else factors.to(grads.dtype).contiguous()
            self._bias.add(classes.start - self._start, grads.T, ones[:, None], first)

    def settle(self, call: Call, factor: Tensor | None = None) -> None:
        for sums in filter(None, (self._weight, self._bias)):
            sums.settle(call, factor)


class InputSums:
    """For the input's gradient: one chunk's at a time, or every token's if the classes take several rounds.

    If the gradient `waits` for its `grad_output` in float16, each row is stored as large as it can be, and `factors`
    say what it then lacks.
    """

    def __init__(self, call: Call, grad: Tensor, tiling: Tiling, holds_all: bool = False, waits: bool = False) -> None:
        self._call = call
        self._grad = grad
        self._holds_all = holds_all
        shape = (call.tokens if holds_all else min(tiling.rows, call.tokens), grad.shape[-1])
        dtype = acc_dtype(grad.dtype)
        self._sums = None if tiling.writes_input else grad.new_empty(shape, dtype=dtype)
        is_scaled = waits and grad.dtype == torch.float16 and grad.shape[-1] > 0
        self.factors = grad.new_empty(call.tokens, dtype=dtype) if is_scaled else None

    def of(self, rows: slice) -> Tensor:
        if self._sums is None:
            return self._grad.view(self._call.tokens, self._grad.shape[-1])[rows]
        return self._sums[rows] if self._holds_all else self._sums[: length(rows)]

    def store(self, rows: slice) -> None:
        call = self._call
        sums = self.of(rows)
        scale = None
        if call.common.group is not None:
            sharding.added_up(sums, call.common.group)
        if self.factors is not None:
            largest = torch.linalg.vector_norm(sums, math.inf, dim=1).clamp_(min=2.0**-100)
            scale = torch.div(largest, FLOAT16_TOP, out=self.factors[rows]).reciprocal()
        if self._sums is not None:
            call.steps.copy_rows(whole(sums), Span(self._grad, rows, call.used), scale)


def scale_input_grad(call: Call, grad: Tensor, factors: Tensor | None, scale: Tensor) -> None:
    span = Span(grad, slice(0, call.tokens), call.used)
    call.steps.copy_rows(span, span, scale if factors is None else chained(factors, scale))


# Writes a tile's gradient into the tensor that it is given.
GradWriter = Callable[[Tile, Tensor], None]


def backward_in_tiles(
    call: Call,
    tiles: Tiles,
    tiling: Tiling,
    rounds: list[tuple[slice, int]],
    write_grads: GradWriter,
    grads: LayerGrads,
    input_sums: InputSums | None,
    waits: bool = False,
) -> Iterator[HeadSums]:
    """Yields each round's sums, which must be settled before the next begins, unless the only one `waits`."""
    chunks = cover(call.tokens, tiling.rows)
    for index, (summed, own) in enumerate(rounds):
        head_sums = HeadSums(grads, summed, own, is_direct=len(chunks) == 1 and not waits)
        # Whole rows give the input's gradient in their first round, and tiles in their last.
        to_input = None if tiling.is_whole and index > 0 else input_sums
        slices = [slice(0, call.classes)] if tiling.is_whole else parts(summed.stop, tiling.width, summed.start)
        for rows in chunks:
            for classes in slices or [summed]:
                tile = tiles.build(rows, classes)
                tile_grads = tiles.room("grads", rows, classes)
                write_grads(tile, tile_grads)
                if to_input is not None:
                    tiles.head.add_input_grad(tile_grads, classes, to_input.of(rows), first=classes.start == 0)
                if grads.weight is not None or grads.bias is not None:
                    head_sums.add(tile_grads, classes, tiles.head.states(rows), None, first=rows.start == 0)
            if to_input is not None and (tiling.is_whole or index == len(rounds) - 1):
                to_input.store(rows)
        yield head_sums
