"""Find two accesses to one place, by different warps, that no barrier orders.

Threads run in step here, so a race never changes a result. It is found from stamps instead. A stamp holds, from
its high bits down: the CTA's serial number, how many barriers that CTA has passed, the warp and the instruction.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

WARP_SHIFT, BARRIER_SHIFT, CTA_SHIFT = 18, 24, 44
INSTRUCTION_BITS = (1 << WARP_SHIFT) - 1
MAX_CTAS = (1 << 63 - CTA_SHIFT) - 2

_SEVERAL_WARPS = (1 << BARRIER_SHIFT) - (1 << WARP_SHIFT)
_SEVERAL_CTAS = (1 << 63) - (1 << CTA_SHIFT)
_CLASHES = {"load": ("store", "atomic"), "store": ("load", "store", "atomic"), "atomic": ("load", "store")}


class History:
    """The latest stamp of each kind of access to each cell of a buffer, or 0.

    Beside those, "contested" has the stamp of a write that races with a load.
    """

    def __init__(self, cells: int) -> None:
        self._stamps: defaultdict[str, ndarray] = defaultdict(lambda: np.zeros(cells, np.int64))
        # Most buffers are only read or only written, so loads are filed once something could clash with them.
        self._unfiled: list[tuple[ndarray, ndarray]] = []

    def visit(self, kind: str, cells: ndarray, stamps: ndarray, changes: ndarray | None) -> Iterator[int]:
        """Note an access to [threads, cells], and yield the instruction number of each one that it races with.

        Two stores of one value do not race, so a store says which threads' values differ from what was or is there.
        """
        stamps = stamps[:, None]
        if kind == "load":
            self._unfiled.append((cells, stamps))
        else:
            for load in self._unfiled:
                self._file("load", *load)
            self._unfiled.clear()
        for other in _CLASHES[kind]:
            if other in self._stamps:
                earlier = self._stamps[other][cells]
                racing = np.logical_or(*_unordered(earlier, stamps))
                if kind == other and changes is not None:
                    racing &= changes[:, None]
                if racing.any():
                    yield from np.unique(earlier[racing] & INSTRUCTION_BITS).tolist()
                    if "load" in (kind, other):
                        self._contest(cells[racing], np.where(kind == "load", earlier, stamps)[racing])
        if kind != "load":
            self._file(kind, cells, stamps)

    def would_race(self, cells: ndarray, stamps: ndarray) -> ndarray:
        """After a whole launch: which threads of one of its loads race with a write."""
        if "contested" not in self._stamps:
            return np.zeros(len(stamps), bool)
        return np.logical_or(*_unordered(self._stamps["contested"][cells], stamps[:, None])).any(1)

    def _contest(self, cells: ndarray, writes: ndarray) -> None:
        """A cell that is contested twice is taken to be so for every load."""
        contested = self._stamps["contested"]
        contested[cells] = np.where(contested[cells] == 0, writes, contested[cells])
        contested[cells[contested[cells] != writes]] |= _SEVERAL_CTAS

    def _file(self, kind: str, cells: ndarray, stamps: ndarray) -> None:
        latest, stamps = self._stamps[kind], np.broadcast_to(stamps, cells.shape)
        before = _unordered(latest[cells], stamps)
        latest[cells] = stamps
        # A cell with several visitors gets a stamp that differs from those of all of them.
        beside = _unordered(latest[cells], stamps)
        for shared, mark in zip(map(np.logical_or, before, beside), (_SEVERAL_WARPS, _SEVERAL_CTAS), strict=True):
            if shared.any():
                latest[cells[shared]] = stamps[shared] | mark


def _unordered(earlier: ndarray, stamps: ndarray) -> tuple[ndarray, ndarray]:
    """Where the earlier access is another warp's since the same barrier, and where it is another CTA's."""
    difference = earlier ^ stamps
    other_warp = (difference >= 1 << WARP_SHIFT) & (difference < 1 << BARRIER_SHIFT)
    return other_warp, (difference >= 1 << CTA_SHIFT) & (earlier != 0)
