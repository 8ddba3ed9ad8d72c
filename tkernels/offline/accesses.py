"""Every memory access of one interpreted launch: how many bytes, whether in bounds, and whether programs race."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

# Half-open byte ranges as an [n, 2] array.
Spans = NDArray[np.int64]
_NO_SPANS: Spans = np.empty((0, 2), np.int64)


class OutOfBoundsError(RuntimeError):
    """Raised before the access happens."""


class Trace:
    def __init__(self, kernel: str, tensors: Mapping[str, Tensor]) -> None:
        self.read = self.written = 0
        self._kernel = kernel
        self._extents = {name: _extent(tensor) for name, tensor in tensors.items() if tensor.numel()}
        self._by_kind: dict[str, list[Spans]] = defaultdict(list)
        self._by_program: dict[tuple[int, ...], list[Spans]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The interpreter reaches memory through four native functions and no other way."""
        native = interpreter._interpreter
        load, store, update, swap = native.load, native.store, native.atomic_rmw, native.atomic_cas

        def watched_load(pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
            self._note("load", pointers, mask, np.dtype(dtype).itemsize)
            return load(pointers, mask, other, dtype)

        def watched_store(pointers: Any, values: Any, mask: Any) -> Any:
            self._note("store", pointers, mask, values.itemsize)
            return store(pointers, values, mask)

        def watched_update(operation: Any, pointers: Any, values: Any, mask: Any, order: Any) -> Any:
            self._note("atomic", pointers, mask, values.itemsize)
            return update(operation, pointers, values, mask, order)

        def watched_swap(pointers: Any, expected: Any, values: Any, order: Any) -> Any:
            self._note("atomic", pointers, True, values.itemsize)
            return swap(pointers, expected, values, order)

        with mock.patch.multiple(
            native, load=watched_load, store=watched_store, atomic_rmw=watched_update, atomic_cas=watched_swap
        ):
            try:
                yield
            except InterpreterError as error:
                if isinstance(error.__cause__, OutOfBoundsError):
                    raise error.__cause__ from None
                raise

    def distinct_bytes(self) -> int:
        """The traffic with a perfect cache: each byte is read at most once, and written at most once."""
        return sum(int(np.diff(self._touched(kind, "atomic")).sum()) for kind in ("load", "store"))

    def races(self) -> list[str]:
        """Bytes that two programs touch, where one writes them and not both are atomic."""
        shared = _overlaps([_union(spans) for spans in self._by_program.values()])
        hazards = {
            "stored": self._touched("store"),
            "both loaded and updated atomically": _overlaps([self._touched("load"), self._touched("atomic")]),
        }
        found = {what: _overlaps([shared, spans]) for what, spans in hazards.items()}
        return [
            f"{self._kernel}: {self._name(int(spans[0, 0]))} is {what}, and two programs touch it"
            for what, spans in found.items()
            if len(spans)
        ]

    def _touched(self, *kinds: str) -> Spans:
        return _union([spans for kind in kinds for spans in self._by_kind[kind]])

    def _note(self, kind: str, pointers: Any, mask: Any, size: int) -> None:
        addresses = pointers[np.broadcast_to(np.asarray(mask, bool), pointers.shape)].astype(np.int64)
        if not addresses.size:
            return
        spans = _union([np.stack([addresses, addresses + size], axis=1)])
        program = interpreter.interpreter_builder.grid_idx
        if not any(low <= spans[0, 0] and spans[-1, 1] <= high for low, high in self._extents.values()):
            first, last = self._name(int(spans[0, 0])), self._name(int(spans[-1, 1]) - 1)
            raise OutOfBoundsError(f"{self._kernel}, program {program}: {kind} from {first} to {last}")
        self.read += addresses.size * size * (kind != "store")
        self.written += addresses.size * size * (kind != "load")
        self._by_kind[kind].append(spans)
        self._by_program[program].append(spans)

    def _name(self, address: int) -> str:
        def distance(name: str) -> int:
            low, high = self._extents[name]
            return max(low - address, address - high + 1)

        nearest = min(self._extents, key=distance, default=None)
        return hex(address) if nearest is None else f"{nearest}{address - self._extents[nearest][0]:+} bytes"


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _in_order(groups: list[Spans]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Starts in ascending order, their ends, and how far the spans up to each one reach."""
    spans = np.concatenate([_NO_SPANS, *groups])
    starts, ends = spans[np.argsort(spans[:, 0], kind="stable")].T
    return starts, ends, np.maximum.accumulate(ends)


def _union(groups: list[Spans]) -> Spans:
    starts, _, reach = _in_order(groups)
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return np.stack([np.append(starts[:1], starts[gaps + 1]), np.append(reach[gaps], reach[-1:])], axis=1)


def _overlaps(groups: list[Spans]) -> Spans:
    """The bytes that lie in two or more groups, each of which is itself a union."""
    starts, ends, reach = _in_order(groups)
    common = np.stack([starts[1:], np.minimum(ends[1:], reach[:-1])], axis=1)
    return _union([common[common[:, 0] < common[:, 1]]])
