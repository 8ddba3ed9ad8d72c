"""Build tiles of logits, with cuBLAS. States and heads that it cannot read in place are copied a part at a time."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.templates.linear_head.call import Call
from tkernels.templates.linear_head.layer import Layer, Span, as_rows, whole
from tkernels.templates.linear_head.plan import Tiling, length, padded, parts
from tkernels.templates.linear_head.scorer import Tile
from tkernels.templates.rows.batch import Window


class Head:
    """A layer's operands, as its matmuls take them.

    An ignored token's gradients are 0, but 0 times a NaN in its state would reach the whole head's. So if that is
    wanted, the states are `cleared`.
    """

    def __init__(self, call: Call, layer: Layer, rows: int, cast: int, cleared: bool = False) -> None:
        self._call = call
        self._layer = layer
        self._rows = min(rows, call.tokens)
        self._cast = cast
        self._counts = call.counts if cleared else None
        self._is_staged = self._counts is not None or call.must_stage(layer.input, layer.dtype)
        self._states: Tensor | None = None
        self._weights: Tensor | None = None
        self._staged_rows: slice | None = None
        self._cast_classes: slice | None = None

    def states(self, rows: slice) -> Tensor:
        if not self._is_staged:
            matrix = as_rows(self._layer.input)
            assert matrix is not None
            return matrix[rows]
        if rows != self._staged_rows or self._states is None:
            states = self.scaled_states(rows, None if self._counts is None else self._counts[rows])
            self._staged_rows = rows
            return states
        return self._states[: length(rows)]

    def scaled_states(self, rows: slice, factors: Tensor | None) -> Tensor:
        input = self._layer.input
        if self._states is None:
            self._states = input.new_empty((self._rows, input.shape[-1]), dtype=self._layer.dtype)
        states = self._states[: length(rows)]
        self._staged_rows = None
        self._call.steps.copy_rows(Span(input, rows, self._call.used), whole(states), factors)
        return states

    def logits(self, rows: slice, classes: slice, out: Tensor) -> Tensor:
        states = self.states(rows)
        bias = self._layer.bias
        for columns, weights in self._slices(classes):
            part = out[:, columns]
            if bias is None:
                add_matmul(part, states, weights.T, first=True)
            elif out.dtype == states.dtype:
                torch.addmm(bias[classes][columns].to(states.dtype), states, weights.T, out=part)
            else:
                add_matmul(part.copy_(bias[classes][columns].to(states.dtype)), states, weights.T, first=False)
        return out

    def add_input_grad(self, grads: Tensor, classes: slice, sums: Tensor, first: bool) -> None:
        """Add a tile's share to the input's gradient."""
        for columns, weights in self._slices(classes):
            add_matmul(sums, grads[:, columns], weights, first and columns.start == 0)

    def _slices(self, classes: slice) -> Iterator[tuple[slice, Tensor]]:
        """The tile's columns, and their rows of the head."""
        weight, dtype = self._layer.weight, self._layer.dtype
        if weight.dtype == dtype or weight[classes].numel() == 0:
            yield slice(0, length(classes)), weight[classes].to(dtype)
            return
        if self._weights is None:
            self._weights = weight.new_empty((self._cast, weight.shape[1]), dtype=dtype)
        for part in parts(classes.stop, self._cast, classes.start):
            # If the whole head fits, it is cast once.
            held = slice(0, len(weight)) if self._cast == len(weight) else part
            if held != self._cast_classes:
                self._weights[: length(held)] = weight[held]
                self._cast_classes = held
            columns = slice(part.start - classes.start, part.stop - classes.start)
            yield columns, self._weights[part.start - held.start : part.stop - held.start]


class Tiles:
    """Builds each tile over the one before. Given the `rooms` of a forward that kept its tile, it builds nothing."""

    def __init__(
        self,
        call: Call,
        tiling: Tiling,
        cast: int,
        label_logits: Tensor | None,
        cleared: bool = False,
        rooms: dict[str, Tensor] | None = None,
    ) -> None:
        self._call = call
        self._tiling = tiling
        self._is_kept = rooms is not None
        self._label_logits = label_logits if call.replaces_labels else None
        self.head = Head(call, call.layer, tiling.rows, cast, cleared)
        self.rooms = rooms or {}
        self._teacher_head = None if call.teacher.layer is None else Head(call, call.teacher.layer, tiling.rows, cast)

    def room(self, name: str, rows: slice, classes: slice, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self.rooms:
            shape = min(self._tiling.rows, self._call.tokens), self._tiling.width
            strides = (padded(shape[1]), 1)
            dtype = dtype or self._call.layer.dtype
            self.rooms[name] = self._call.layer.input.new_empty_strided(shape, strides, dtype=dtype)
        return self.rooms[name][: length(rows), : length(classes)]

    def build(self, rows: slice, classes: slice, is_first: bool = True, out: Tensor | None = None) -> Tile:
        """16-bit logits go to `out`, or else to the room for their gradient."""
        call = self._call
        if call.setup.fp32_logits:
            logits = self.room("float32", rows, classes, torch.float32)
        else:
            logits = self.room("grads", rows, classes) if out is None else out
        if not self._is_kept:
            self.head.logits(rows, classes, logits)
        label_logits = None if self._label_logits is None else self._label_logits[rows]
        if label_logits is not None and not call.common.kernels:
            upcast = self._with_labels(rows, classes, logits, label_logits)
            return Tile(rows, classes, upcast, None, Window(classes.start, is_first, rounded_logits=logits))
        return Tile(
            rows, classes, logits, self._teacher_logits(rows, classes), Window(classes.start, is_first, label_logits)
        )

    def _teacher_logits(self, rows: slice, classes: slice) -> Tensor | None:
        call, given = self._call, self._call.teacher.input
        if given is None:
            return None
        if self._teacher_head is None and (matrix := as_rows(given, call.used)) is not None:
            return matrix[rows, classes]
        room = self.room(
            "teacher", rows, classes, given.dtype if self._teacher_head is None else acc_dtype(call.teacher.dtype)
        )
        if self._teacher_head is None:
            call.steps.copy_rows(Span(given[..., classes], rows, call.used), whole(room))
        elif not self._is_kept:
            self._teacher_head.logits(rows, classes, room)
        return room

    def _with_labels(self, rows: slice, classes: slice, logits: Tensor, label_logits: Tensor) -> Tensor:
        """A kernel puts them in as it reads. Torch needs a copy that is wide enough to hold them."""
        assert self._call.batch.target is not None
        upcast = self.room("float32", rows, classes, torch.float32).copy_(logits)
        if length(classes):
            place = self._call.batch.target[rows, None].long() - classes.start
            column = place.clamp(0, length(classes) - 1)
            upcast.scatter_(1, column, torch.where(place == column, label_logits[:, None], upcast.gather(1, column)))
        return upcast


# The side of the blocks in which factors are upcast, where torch has no matmul that is wider than its factors.
CPU_BLOCK, DEVICE_BLOCK = 512, 2048


def add_matmul(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 beside 16-bit factors. If `first`, it is only written."""
    beta = 0 if first else 1
    # torch's counter of FLOPs does not see `addmm_`, but a meta tensor has no other matmul of mixed types.
    if total.dtype == left.dtype and first:
        torch.mm(left, right, out=total)
    elif total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
    elif total.is_meta:
        total.addmm_(left, right, beta=beta)
    elif total.dtype == torch.float32 and len(right) and _has_float32_matmul(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        _add_upcast(total, left, right, first)


def _has_float32_matmul(factor: Tensor) -> bool:
    if not factor.is_cuda:
        return False
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device) >= (8, 0)


def _add_upcast(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    side = CPU_BLOCK if total.is_cpu else DEVICE_BLOCK
    dtype = acc_dtype(left.dtype)
    for rows, columns in itertools.product(*[parts(size, side) for size in total.shape]):
        block = total[rows, columns]
        sums = (block.zero_() if first else block).to(dtype)
        for inner in parts(len(right), side):
            sums.addmm_(left[rows, inner].to(dtype), right[inner, columns].to(dtype))
        if sums is not block:
            block.copy_(sums)
