"""Global and shared memory, which check and count every access."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from .errors import Fault
from .parser import Instruction
from .races import History
from .report import Race, Report, UnwrittenRead

# Buffers lie this many address bits apart, so that an access past the end of one never lands in another.
SPACING = 44
# Bytes for a load that races. A maximum or a comparison would swallow NaN, which the first make, but no large number.
GARBAGE = (0xFF, 0x62)
SECTOR_SHIFT = 5


@dataclass(eq=False)
class Buffer:
    """An allocation, as bytes. Its first byte is taken to be as aligned as a GPU's allocations are.

    `allowed` marks the bytes that may be touched, if not all may, and `unwritten` those that hold nothing yet, if
    any. Races are tracked in cells of `cell` bytes.
    """

    name: str
    data: ndarray
    allowed: ndarray | None = None
    unwritten: ndarray | None = None
    cell: int = 1


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int = 0


class Access(NamedTuple):
    """One instruction's "load", "store" or "atomic" of `width` bytes. The arrays cover the threads that take part."""

    kind: str
    width: int
    addresses: ndarray
    threads: ndarray
    stamps: ndarray
    instruction: Instruction


Combine = Callable[[Any, Any], Any]


class Space(ABC):
    """Given the `foresight` of an earlier run's histories, it hands garbage to each load that races."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.histories: dict[Buffer, History] = {}
        self.foresight: dict[Buffer, History] = {}
        self.garbage = GARBAGE[0]

    def perform(self, access: Access, values: ndarray | None = None, combine: Combine | None = None) -> ndarray:
        """Return what was there, as [threads, bytes]. A store's `values` have that shape, and an atomic's a type."""
        if np.count_nonzero(misaligned := access.addresses & (access.width - 1)):
            raise Fault(f"a {access.width}-byte {access.kind} is {misaligned.max()} bytes past an aligned address")
        buffer, offsets = self._locate(access)
        rows, row = _in_rows(buffer.data, access.width), offsets // access.width
        found, changes = rows.take(row, 0), None
        if buffer.unwritten is not None:
            unwritten = _in_rows(buffer.unwritten, access.width)
            if access.kind == "store":
                unwritten[row] = False
            elif unwritten.take(row, 0).any():
                self._report.unwritten_reads.add(UnwrittenRead(buffer.name, access.instruction))
        if values is not None and combine is None:
            rows[row] = values
            changes = (found != values).any(1)
            if (lost := (rows.take(row, 0) != values).any(1)).any():
                self._note_lost_stores(buffer, access, row, lost)
        elif values is not None and combine is not None:
            items, before = rows.view(values.dtype)[:, 0], found.view(values.dtype)[:, 0]
            for thread, at in enumerate(row):
                before[thread], items[at] = items[at], combine(items[at], values[thread])
        if buffer not in self.histories:
            self.histories[buffer] = History(len(buffer.data) // buffer.cell + 1)
        cells = (offsets // buffer.cell)[:, None] + np.arange(max(access.width // buffer.cell, 1))
        for earlier in self.histories[buffer].visit(access.kind, cells, access.stamps, changes):
            self._report.races.add(Race(buffer.name, self._report.kernel.instructions[earlier], access.instruction))
        if access.kind == "load" and buffer in self.foresight:
            racing = self.foresight[buffer].would_race(cells, access.stamps)
            found[racing] = np.where(found[racing] == self.garbage, 0, self.garbage)
        return found

    def _note_lost_stores(self, buffer: Buffer, access: Access, row: ndarray, lost: ndarray) -> None:
        """One instruction stored different values in one place. It is a dispute if each loser's warp has a winner."""
        places = access.threads // 32 << SPACING | row
        if isinstance(self, Shared) and np.isin(places[lost], places[~lost]).all():
            self._report.disputed_stores.add(access.instruction)
        else:
            self._report.races.add(Race(buffer.name, access.instruction, access.instruction))

    @abstractmethod
    def _locate(self, access: Access) -> tuple[Buffer, ndarray]:
        """The buffer, and each thread's offset in it."""


class Global(Space):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._buffers: list[Buffer] = []
        self._touched: dict[tuple[str, Buffer], ndarray] = {}

    def address_of(self, pointer: Pointer) -> int:
        if pointer.buffer not in self._buffers:
            self._buffers.append(pointer.buffer)
        return (self._buffers.index(pointer.buffer) + 1 << SPACING) + pointer.offset

    def _locate(self, access: Access) -> tuple[Buffer, ndarray]:
        """All threads of an instruction must be in one buffer, as they are unless a kernel selects among pointers."""
        number = int(access.addresses[0]) + (1 << SPACING - 1) >> SPACING
        if not 0 < number <= len(self._buffers):
            raise Fault(f"a {access.kind} at {int(access.addresses[0]):#x} is near no buffer")
        buffer, offsets = self._buffers[number - 1], access.addresses - (number << SPACING)
        outside = (offsets < 0) | (offsets > len(buffer.data) - access.width)
        if buffer.allowed is not None and not outside.any():
            outside = ~_in_rows(buffer.allowed, access.width).take(offsets // access.width, 0).all(1)
        if outside.any():
            where = f"at byte {offsets[outside][0]} of a buffer of {len(buffer.data)}"
            raise Fault(f"a {access.width}-byte {access.kind} is outside {buffer.name}, {where}")
        self._count(access, buffer, offsets >> SECTOR_SHIFT)
        return buffer, offsets

    def _count(self, access: Access, buffer: Buffer, sectors: ndarray) -> None:
        report, kind = self._report, access.kind
        report.bytes[kind] += access.width * len(sectors)
        report.widths[8 * access.width] += len(sectors)
        requests = np.sort(access.threads // 32 << SPACING | sectors)
        report.sectors[kind] += 1 + int(np.count_nonzero(requests[1:] != requests[:-1]))
        if (kind, buffer) not in self._touched:
            self._touched[kind, buffer] = np.zeros((len(buffer.data) >> SECTOR_SHIFT) + 1, bool)
        self._touched[kind, buffer][sectors] = True

    def count_distinct_sectors(self) -> None:
        for (kind, _), touched in self._touched.items():
            self._report.distinct_sectors[kind] += int(np.count_nonzero(touched))


class Shared(Space):
    """That of several CTAs, one after another. It starts as NaN in every float type."""

    def __init__(self, report: Report, size: int, ctas: int, threads: int) -> None:
        super().__init__(report)
        self._size, self._pitch, self._threads = size, -(-size // 16) * 16, threads
        data = np.full(ctas * self._pitch, 0xFF, np.uint8)
        self._buffer = Buffer("shared memory", data, unwritten=np.ones(len(data), bool))

    def _locate(self, access: Access) -> tuple[Buffer, ndarray]:
        if access.addresses.min() < 0 or access.addresses.max() > self._size - access.width:
            raise Fault(f"a {access.width}-byte {access.kind} is outside the {self._size} bytes of shared memory")
        return self._buffer, access.threads // self._threads * self._pitch + access.addresses


def _in_rows(data: ndarray, width: int) -> ndarray:
    return data[: len(data) // width * width].reshape(-1, width)
