"""Choose a schedule and its tiles, and place them. Integers only, so that a test can try thousands of shapes.

The budget is the bytes that a step may hold beside its gradients. Of the plans that fit it, the one with the fewest
matmuls wins. A gradient's own bytes are free until they are written, and plans borrow them.
"""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

from tkernels.templates.linear_head.plan import (
    ALIGNMENT,
    GRAD_IN_FORWARD,
    RECOMPUTE,
    STEP,
    WHOLE_ROWS,
    Plan,
    Store,
    Tiling,
    Work,
    length,
    padded,
    parts,
    round_down,
    round_up,
    rounds,
    store_bytes,
)

# With fewer rows than this, a matmul is bound by reading the head. More than the most gain nothing.
MIN_ROWS, ADDED_ROWS, MAX_ROWS = 768, 1024, 4096
KEPT_WIDTH = 4096
# A larger tile would save the host nothing more.
MAX_TILE_BYTES = 2**29
# Registers hold a 16-bit row up to this long, so a kernel for whole rows reads it once.
MAX_HELD_CLASSES = 32768


@functools.lru_cache(maxsize=256)
def choose(work: Work, budget: int) -> Plan:
    cast = 0
    if work.cast_bytes:
        cast = min(max(round_down(budget // 4 // work.cast_bytes, work.step), _min_width(work)), max(work.classes, 1))
    # Ranks exchange sums chunk by chunk, so a chunk must not depend on a rank's classes, layouts or frozen tensors.
    rows = _chunk_rows(work, budget // 2, work.hidden * (work.itemsize + work.sum_size)) if work.is_sharded else None
    options = _Candidates(work, budget - cast * work.cast_bytes, cast, rows)
    in_forward = work.is_cross_entropy and work.has_one_grad and any(work.wanted) and work.tokens > 0
    in_forward_plans = [options.keeping(), options.adding()] if in_forward else []
    if work.is_sharded:
        candidates = in_forward_plans or [options.recompute_in_tiles()]
    else:
        whole = [options.rows(), options.kept()]
        first = (
            in_forward_plans + whole if work.is_sure and work.classes > MAX_HELD_CLASSES else whole + in_forward_plans
        )
        candidates = [*first, options.recompute_in_tiles(), *options.recompute_in_rows()]
    return min(filter(None, candidates), key=lambda plan: plan.matmuls)._replace(cast=cast)


class _Candidates(NamedTuple):
    """Each plan, or None if it does not apply. `budget` is what the cast heads leave."""

    work: Work
    budget: int
    cast: int
    fixed_rows: int | None

    def keeping(self) -> Plan:
        """Slices of all the tokens. Each lies past its own part of the gradient, which is written in order."""
        work = self.work
        fp32_bytes = 4 * work.fp32_logits
        frozen = self._tiling(min(self.budget, MAX_TILE_BYTES), work.row_bytes(True, False), work.itemsize + fp32_bytes)
        if not work.wanted.head:
            # If another value gets a gradient after all, recompute's backward takes the same tiles.
            return Plan(GRAD_IN_FORWARD, 2, frozen, frozen)
        states = round_up(work.itemsize * work.tokens * work.hidden, ALIGNMENT)
        borrows = 2 * states > self.budget
        width = min(frozen.width, KEPT_WIDTH * max(KEPT_WIDTH // (2 * max(work.hidden, 1)), 1))
        of_row = work.row_bytes(True, False) + fp32_bytes * padded(width)
        rows = self.fixed_rows or _chunk_rows(work, self.budget, of_row)
        end = round_down(work.lent_bytes, ALIGNMENT) - (states if borrows else 0)
        stores = _kept_stores(work, width, end, 0 if borrows else self.budget - max(states, rows * of_row))
        # The other classes pass through the widest store, and would take many launches if that were narrow.
        widest = max([length(store.classes) for store in stores], default=0)
        if 2 * widest < width:
            return self._grad_in_forward(frozen, [])
        return self._grad_in_forward(Tiling(rows, widest), stores)._replace(states_offset=end if borrows else None)

    def adding(self) -> Plan | None:
        """A stored class needs its sums and one chunk's logits. Either may lie in the gradient, or beside it."""
        work = self.work
        if not (work.is_summed and work.wanted.head):
            return None
        widest = self.cast or max(work.classes, 1)
        of_row = work.row_bytes(True, True)
        if work.fp32_logits:
            # These pass through a room of their own, which a quarter of the budget pays for.
            widest = min(widest, max(round_down(self.budget // (16 * ADDED_ROWS), work.step), _min_width(work)))
            of_row += 4 * padded(widest)
        # A cast head is cast again for each chunk, and a roomy budget can afford the longer chunks too.
        is_long = self.cast or self.budget >= work.itemsize * work.classes * (work.hidden + 2 * ADDED_ROWS)
        rows = self.fixed_rows or _chunk_rows(work, self.budget, of_row, ADDED_ROWS * (2 if is_long else 1))
        spare = self.budget - rows * of_row
        half = work.max_own(work.classes)
        sum_bytes = work.sum_size * work.hidden * work.wanted.weight

        def room(classes: int) -> int:
            whole, rest = divmod(classes, widest)
            return whole * store_bytes(work, rows, widest) + (store_bytes(work, rows, rest) if rest else 0)

        # Classes with their sums in the gradient and their logits beside it, with both in it, and with both beside it.
        beside = _largest(half, work.step, lambda n: room(n) <= spare)
        inside = _largest(
            half - beside,
            work.step,
            lambda n: round_up((beside + n) * sum_bytes, ALIGNMENT) + room(n) <= work.lent_bytes,
        )
        paid = _largest(work.classes - half, work.step, lambda n: room(half) + room(n) + n * sum_bytes <= spare)
        own = beside + inside
        at = round_up((beside + inside) * sum_bytes, ALIGNMENT)
        stores = [Store(classes, None) for classes in parts(beside, widest)]
        for classes in parts(own, widest, beside):
            stores.append(Store(classes, at))
            at += store_bytes(work, rows, length(classes))
        stores += [Store(classes, None) for classes in parts(own + paid, widest, own)]
        if not stores:
            return None
        tiling = Tiling(rows, max(length(store.classes) for store in stores))
        return self._grad_in_forward(tiling, stores)._replace(adds=True, own=own)

    def rows(self) -> Plan | None:
        work = self.work
        is_ready = work.tokens > 0 and (work.is_summed or not work.wanted.head)
        if not (any(work.wanted) and work.has_one_grad and is_ready):
            return None
        own = work.max_own(work.classes)
        tiling = self._whole_rows(work.classes - own)
        if tiling is None:
            return None
        return Plan(WHOLE_ROWS, 1 + work.teacher_matmuls + work.wanted.matmuls, tiling, tiling, own=own)

    def kept(self) -> Plan | None:
        work = self.work
        tiling = self._whole_rows(0)
        if tiling is None or tiling.rows < work.tokens:
            return None
        return Plan(RECOMPUTE, 1 + work.teacher_matmuls + work.wanted.matmuls, tiling, tiling, keeps=True)

    def recompute_in_tiles(self) -> Plan | None:
        """The backward has the forward's tiles. A matmul of another shape may round a logit otherwise."""
        work = self.work
        if not work.passes:
            return None
        tiling = self._tiling_for_backward(work.row_bytes(True, True), work.itemsize + work.logit_bytes)
        return self._recompute(tiling, 1 if tiling.width >= work.classes else work.passes, 1)

    def recompute_in_rows(self) -> list[Plan]:
        """Each round builds all the logits. With room for half of the sums, there is only one."""
        work = self.work
        counts = [0]
        if work.class_sum_bytes:
            quarter = max(self.budget // 4 // work.class_sum_bytes, _min_width(work))
            counts = [max(work.classes - work.max_own(work.classes), 16), quarter]
        tilings = [self._whole_rows(count, is_last_resort=count == counts[-1]) for count in counts]
        return [self._recompute(tiling, 1, len(rounds(work, tiling))) for tiling in tilings if tiling]

    def _grad_in_forward(self, tiling: Tiling, stores: list[Store]) -> Plan:
        work = self.work
        again = self._tiling_for_backward(work.row_bytes(False, True), work.itemsize + 4 * work.fp32_logits)
        rebuilt = 1 - (stores[-1].classes.stop if stores else 0) / max(work.classes, 1)
        return Plan(GRAD_IN_FORWARD, 1 + work.wanted.matmuls + rebuilt, tiling, again, stores=tuple(stores))

    def _recompute(self, tiling: Tiling, forward: int, backward: int) -> Plan:
        work = self.work
        builds = forward + backward * any(work.wanted)
        return Plan(RECOMPUTE, builds * (1 + work.teacher_matmuls) + work.wanted.matmuls, tiling, tiling)

    def _tiling_for_backward(self, of_row: int, of_logit: int) -> Tiling:
        """A quarter of the budget is left over beside a trained head, towards the sums of all the input's gradient."""
        work = self.work
        budget = min(self.budget, MAX_TILE_BYTES)
        tiling = self._tiling(budget * 3 // 4 if work.wanted.weight else budget, of_row, of_logit, work.class_sum_bytes)
        return tiling._replace(summed=tiling.width)

    def _tiling(self, budget: int, of_row: int, of_logit: int, of_class: int = 0) -> Tiling:
        work = self.work
        classes = max(self.work.classes, 1)
        # Beside wide states, a tile of fewer rows is larger, unless the cast head bounds its width.
        max_rows = MAX_ROWS // 2 if work.hidden >= 4096 and not self.cast else MAX_ROWS
        rows = self.fixed_rows or _chunk_rows(work, budget, of_row, max_rows, of_logit)
        fits = round_down((budget - rows * of_row) // (rows * of_logit + of_class), max(work.step, padded(1)))
        width = min(max(fits, _min_width(work)), self.cast or classes)
        if width < classes:
            return Tiling(rows, _even(classes, width, work.step))
        # Short rows leave room for longer chunks, and so for fewer launches.
        most = (budget - classes * of_class) // (of_row + padded(classes) * of_logit)
        return Tiling(self.fixed_rows or _even(work.tokens, max(most, rows), 16), classes)

    def _whole_rows(self, summed: int, is_last_resort: bool = False) -> Tiling | None:
        work = self.work
        writes = work.writes_input and self.cast in (0, work.classes)
        of_row = work.row_bytes(not writes, True) + padded(work.classes) * (work.itemsize + work.logit_bytes)
        most = (self.budget - summed * work.class_sum_bytes) // of_row
        if most < min(work.tokens, MIN_ROWS if work.passes else 1) and (work.passes or not is_last_resort):
            return None
        return Tiling(_even(work.tokens, max(most, 1), 16), work.classes, summed, True, writes)


def _kept_stores(work: Work, width: int, end: int, spare: int) -> list[Store]:
    """As many as fit in the gradient up to `end`, and in `spare` bytes beside it. The last ones may be narrower."""
    stores = list[Store]()
    first = 0
    free = 0

    def offset(count: int) -> int:
        return max(free, round_up(work.grad_size * (first + count) * work.hidden, ALIGNMENT))

    def size(count: int) -> int:
        return store_bytes(work, work.tokens, count)

    while first < work.classes:
        most = min(width, work.classes - first)
        inside = _largest(most, work.step, lambda count: offset(count) + size(count) <= end)
        beside = _largest(most, work.step, lambda count: size(count) <= spare)  # noqa: B023
        if not (count := max(inside, beside)):
            break
        stores.append(Store(slice(first, first + count), offset(count) if count == inside else None))
        free, spare = (offset(count) + size(count), spare) if count == inside else (free, spare - size(count))
        first += count
    return stores


def _min_width(work: Work) -> int:
    return min(round_up(-(-max(work.classes, 1) // 3), 16), STEP)


def _chunk_rows(work: Work, budget: int, of_row: int, most: int = MAX_ROWS, of_logit: int = 0) -> int:
    """At most three fifths of the budget go to what the rows need beside the tile. Powers of two fill whole waves.

    The other two fifths must hold the narrowest tile.
    """
    least = min(-(-max(work.tokens, 1) // 3), STEP)
    of_tile_row = STEP * max(of_logit, 2 * work.itemsize)
    fits = budget * 3 // 5 // max(of_row, of_tile_row * 3 // 2)
    return _even(work.tokens, max(min(2 ** fits.bit_length() // 2, most), least), 16)


def _even(size: int, most: int, step: int) -> int:
    """As few parts as `most` allows. They are about equal, so that no small one is left over."""
    each = -(-max(size, 1) // -(-max(size, 1) // most))
    return each if each >= size else min(round_up(each, step), most)


def _largest(limit: int, step: int, fits: Callable[[int], bool]) -> int:
    """`limit` if that fits, or else the largest multiple of `step` that does, or 0."""
    if fits(limit):
        return limit
    return step * bisect.bisect(range(step, limit, step), False, key=lambda count: not fits(count))
