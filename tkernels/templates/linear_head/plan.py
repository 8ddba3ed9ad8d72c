"""What the planner takes and gives, and how a plan cuts its work. Nothing here holds a tensor."""

from typing import NamedTuple

DEFAULT_BUDGET = 128 * 2**20

# A cross entropy. Its forward also finds the input's gradient, and stores what fits for the head's.
GRAD_IN_FORWARD = "grad_in_forward"
# Any loss whose `grad_output` can come last. Its forward takes whole rows, and finds all the gradients.
WHOLE_ROWS = "whole_rows"
# Any loss. Its forward only adds up each row, and its backward builds the logits again, unless all of them fit.
RECOMPUTE = "recompute"

# Every buffer, and every row of logits, starts on this many bytes. cuBLAS leaves its fast kernels otherwise.
ALIGNMENT = 128
# Tiles come in multiples of this, and are at least this large, unless the whole problem is small.
STEP = 256


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool

    @property
    def head(self) -> bool:
        return self.weight or self.bias

    @property
    def matmuls(self) -> int:
        return self.input + self.weight


class Work(NamedTuple):
    """
    Attributes:
        itemsize, grad_size: Of the matmuls' type, and of the head's gradient.
        staged_bytes: For each token of a chunk, of states that must be copied before a matmul can take them.
        stages_input: Whether those include the input's.
        cast_bytes: For each class, of heads that must be cast.
        logit_bytes: For each logit, beside its place in the matmuls' type.
        fp32_logits: Whether those include float32 logits from 16-bit matmuls.
        writes_input: Whether one matmul could write the input's gradient as it is.
        teacher_matmuls: What a second head's logits cost, in matmuls.
        passes: How often the forward must go over a row in tiles, or 0 if it needs the row whole.
        is_cross_entropy, has_one_grad: Whether grad_in_forward can serve, and whether the forward's gradient would
            lack only `grad_output`.
        is_sure: Whether no other value can get a gradient after all.
        is_summed: Whether `grad_output` is one number for all tokens.
        lends: Whether the head's gradient lies class by class, so that its bytes can be borrowed.
    """

    tokens: int
    hidden: int
    classes: int
    wanted: Wanted
    itemsize: int = 2
    grad_size: int = 2
    staged_bytes: int = 0
    stages_input: bool = False
    cast_bytes: int = 0
    logit_bytes: int = 0
    fp32_logits: bool = False
    writes_input: bool = True
    teacher_matmuls: float = 0.0
    passes: int = 1
    is_cross_entropy: bool = True
    has_one_grad: bool = True
    is_sure: bool = True
    is_summed: bool = True
    is_sharded: bool = False
    lends: bool = True

    @property
    def sum_size(self) -> int:
        return max(self.itemsize, 4)

    @property
    def grad_bytes(self) -> int:
        return self.grad_size * self.classes * self.hidden * self.wanted.weight

    @property
    def lent_bytes(self) -> int:
        return self.grad_bytes * self.lends

    @property
    def class_sum_bytes(self) -> int:
        """Of one class's sums, where its gradient is too narrow to hold them."""
        return self.sum_size * self.hidden * (self.wanted.weight and self.grad_size < self.sum_size)

    @property
    def step(self) -> int:
        return STEP if self.classes >= 4 * STEP else 16

    def row_bytes(self, sums: bool, copy: bool) -> int:
        """For each token of a chunk, with `sums` for its gradient, and a `copy` of its state for the head's."""
        copied = self.itemsize * (copy and self.wanted.weight and not self.stages_input)
        return self.staged_bytes + self.hidden * (copied + self.sum_size * (sums and self.wanted.input))

    def max_own(self, classes: int) -> int:
        """How many of `classes` can have their sums in the bytes of all their gradients."""
        return round_down(classes // 2, self.step) * self.lends if self.class_sum_bytes else classes


class Tiling(NamedTuple):
    """
    Attributes:
        summed: The classes for whose sums there is room beside the gradient.
        is_whole: Whether each tile must be whole rows, even for a round that sums only some of the classes.
        writes_input: Whether its one matmul writes the input's gradient, with no sums between.
    """

    rows: int
    width: int
    summed: int = 0
    is_whole: bool = False
    writes_input: bool = False


class Store(NamedTuple):
    """Room for a tile and its tokens' shifts: `offset` bytes into the head's gradient, or if None its own."""

    classes: slice
    offset: int | None


class Plan(NamedTuple):
    """
    Attributes:
        cast: How many classes of a head are cast at a time.
        stores: Of grad_in_forward, from class 0 on. They hold all tokens until the backward or, if it `adds`, one
            chunk until that is added to the head's sums.
        own: How many classes have their sums in the head's gradient, if the forward adds.
        states_offset: Where that gradient has room for the states that multiply the stores, if the budget has none.
        keeps: Whether recompute's one tile waits for the backward.
    """

    schedule: str
    matmuls: float
    forward: Tiling
    backward: Tiling
    cast: int = 0
    stores: tuple[Store, ...] = ()
    adds: bool = False
    own: int = 0
    states_offset: int | None = None
    keeps: bool = False

    @property
    def stored(self) -> int:
        return self.stores[-1].classes.stop if self.stores else 0

    @property
    def holds_head(self) -> bool:
        return self.schedule == WHOLE_ROWS or bool(self.stores)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def round_down(size: int, step: int) -> int:
    return max(size, 0) // step * step


def padded(classes: int) -> int:
    """The stride of a row of logits, which is the same for every type."""
    return round_up(classes, ALIGNMENT // 2)


def length(part: slice) -> int:
    count: int = part.stop - part.start
    return count


def parts(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def cover(size: int, step: int) -> list[slice]:
    """At least one part, since a gradient must be written even if there are no tokens."""
    return parts(size, step) or [slice(0, 0)]


def store_bytes(work: Work, rows: int, classes: int) -> int:
    return round_up(rows * (padded(classes) * work.itemsize + work.sum_size), ALIGNMENT)


def rounds(work: Work, tiling: Tiling, first: int = 0) -> list[tuple[slice, int]]:
    """The classes that each pass over the tokens sums, and how many of them do so in the gradient's own bytes.

    A 16-bit gradient has room for the sums of half of the classes that are left.
    """
    if not work.class_sum_bytes or work.tokens <= tiling.rows:
        return [(slice(first, work.classes), work.classes - first)]
    found: list[tuple[slice, int]] = []
    while not found or first < work.classes:
        left = work.classes - first
        own = work.max_own(left)
        count = (
            left
            if own + tiling.summed >= left
            else round_down(own + tiling.summed, 16 if tiling.is_whole else tiling.width)
        )
        found.append((slice(first, first + count), min(own, count)))
        first += count
    return found


def describe(work: Work, plan: Plan) -> str:
    rows = min(plan.forward.rows, work.tokens)
    width = plan.forward.width
    lines = [
        f"Schedule: {plan.schedule}, with the FLOPs of {plan.matmuls:.2f} matmuls.",
        f"It takes the logits in tiles of up to [{rows}, {width}].",
    ]
    if plan.schedule == GRAD_IN_FORWARD and work.wanted.head:
        way = "adds up the head's gradient for" if plan.adds else "keeps the tiles of"
        lines.append(f"The forward {way} {plan.stored:,} of the {work.classes:,} classes.")
        if borrowed := sum(store.offset is not None for store in plan.stores):
            lines.append(f"That gradient's own bytes hold {borrowed} of the {len(plan.stores)} stored tiles.")
    if plan.keeps:
        lines.append("The logits wait for the backward.")
    elif plan.schedule == RECOMPUTE or (
        plan.schedule == GRAD_IN_FORWARD and work.wanted.head and plan.stored < work.classes
    ):
        again = plan.backward
        count = len(rounds(work, again, plan.stored))
        passes = "1 round" if count == 1 else f"{count} rounds"
        lines.append(
            f"The backward builds {work.classes - plan.stored:,} classes again, in tiles of up to "
            f"[{min(again.rows, work.tokens)}, {again.width}], and in {passes} over the tokens."
        )
    return "\n".join(lines)
