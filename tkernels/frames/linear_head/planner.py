"""Choose when the gradients' two products run, and over which parts of the logits.

Of the schedules whose logits fit the budget, the fewest products win, and then the lowest peak.
"""

import operator
from typing import NamedTuple

import torch

from tkernels.host import arguments

# No gradient is wanted.
LOSS_ONLY = "loss only"
# All logits fit. The forward turns them into their gradient, and the backward multiplies.
KEPT = "kept"
# The forward multiplies chunk by chunk of the tokens, and the backward only scales. One number must do for that, or
# one a token if only the input's gradient is wanted.
EARLY = "early"
# Each token has an upstream gradient of its own, so the backward has to build the logits again. It does so in the
# forward's parts: a product of another shape may round a logit otherwise, and a confident token's p - 1 would then no
# longer cancel. Slices of the classes need no accumulator for the head, and chunks of the tokens none for the input.
SLICED, RECOMPUTED = "sliced", "recomputed"

# cuBLAS leaves its fast kernels unless every row starts on a 16-byte boundary.
ALIGNMENT = 8
# With fewer rows than this, the products are bound by reading the weight and its gradient.
FEWEST_DEFAULT_ROWS, MOST_DEFAULT_ROWS = 2048, 8192
FEWEST_SLICED_CLASSES, SLICE_BYTES = 2048, 2**28


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    classes: int
    dtype: torch.dtype


class Plan(NamedTuple):
    """`one_sweep` is whether the stored slopes lack a factor for each token."""

    schedule: str
    most_rows: int
    slice_bytes: int = SLICE_BYTES
    one_sweep: bool = False

    def products(self, wanted: Wanted) -> int:
        return 1 + wanted.input + wanted.weight + (self.schedule in (SLICED, RECOMPUTED))


def padded(classes: int) -> int:
    return (classes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def parse_budget(memory_budget: float | None, classes: int, itemsize: int) -> int | None:
    if memory_budget is None:
        return None
    budget = int(arguments.finite_number("memory_budget", memory_budget, "a number of bytes, or None"))
    least = max(padded(classes), 1) * itemsize
    if budget < least:
        raise ValueError(f"memory_budget must be at least {least} bytes, which hold one token's logits; got {budget}")
    return operator.index(budget)


def choose(sizes: Sizes, budget: int | None, reduction: str, wanted: Wanted, can_slice: bool, is_sharded: bool) -> Plan:
    """Ranks must choose alike whatever their class counts, so a sharded head compares no peaks."""
    tokens, hidden, classes, dtype = sizes
    trains_head = wanted.weight or wanted.bias

    def rows(by_default: int) -> int:
        within = max(FEWEST_DEFAULT_ROWS, min(by_default, MOST_DEFAULT_ROWS))
        return operator.index(within if budget is None else budget // (max(padded(classes), 1) * dtype.itemsize))

    if not trains_head:
        return Plan(EARLY if wanted.input else LOSS_ONLY, rows(0))
    # In 16 bits, `hidden` rows of logits are as large as the head's gradient, and twice that as its accumulator.
    kept, best = Plan(KEPT, rows(2 * hidden)), Plan(RECOMPUTED if reduction == "none" else EARLY, rows(hidden))
    fits = arguments.surely(tokens <= kept.most_rows)
    if is_sharded:
        return kept if fits else best

    def is_lower(plan: Plan, other: Plan) -> bool:
        return arguments.surely(peak_bytes(sizes, plan, wanted) < peak_bytes(sizes, other, wanted))

    if fits:
        return best if best.schedule == EARLY and is_lower(best, kept) else kept
    if best.schedule == RECOMPUTED and can_slice:
        sliced = Plan(SLICED, best.most_rows, min(budget or SLICE_BYTES, SLICE_BYTES))
        slice_fits = budget is None or arguments.surely(FEWEST_SLICED_CLASSES * tokens * dtype.itemsize <= budget)
        best = sliced if slice_fits and is_lower(sliced, best) else best
    # The default gives way by half if that saves a product, and by any amount if that saves memory.
    saves_product = reduction == "none" and arguments.surely(2 * tokens <= 3 * kept.most_rows)
    return kept if budget is None and (saves_product or is_lower(kept, best)) else best


def chunks(tokens: int, most_rows: int) -> list[slice]:
    """At least one, and as few as the budget allows. They are equal, so no small one is left over."""
    step = _even_step(tokens, most_rows)
    step = padded(step) if padded(step) <= most_rows else step
    return [slice(start, min(start + step, tokens)) for start in range(0, max(tokens, 1), step)]


def slices(sizes: Sizes, plan: Plan) -> list[slice]:
    # Each starts at a multiple of 16, as the kernels are compiled for.
    step = -(-_even_step(sizes.classes, _most_classes(sizes, plan) // 16 * 16) // 16) * 16
    return [slice(start, min(start + step, sizes.classes)) for start in range(0, sizes.classes, step)]


def logits_shape(sizes: Sizes, plan: Plan) -> tuple[int, int]:
    """Of those that are held at once, to within alignment."""
    if plan.schedule == SLICED:
        return sizes.tokens, _even_step(sizes.classes, _most_classes(sizes, plan))
    return sizes.tokens if plan.schedule == KEPT else _even_step(sizes.tokens, plan.most_rows), sizes.classes


def peak_bytes(sizes: Sizes, plan: Plan, wanted: Wanted) -> int:
    """The most that a step holds, gradients included, less a few numbers for each token."""
    (tokens, hidden, classes, dtype), (rows, columns) = sizes, logits_shape(sizes, plan)
    own, wide = dtype.itemsize, arguments.wide(dtype).itemsize
    input, head = tokens * hidden * wanted.input, classes * hidden * wanted.weight
    logits, grads = own * rows * padded(columns), own * (input + head)
    # The head's gradient reads a copy of the hidden states, in which ignored tokens are 0.
    copy, accumulator, is_half = own * rows * hidden * wanted.weight, wide * (wide > own), dtype == torch.float16
    if plan.schedule == EARLY:
        sums = (wide if is_half else own) * input + wide * head
        return sums + torch.sym_max(logits + copy, grads)  # type: ignore[return-value]
    if plan.schedule == KEPT:
        return logits + grads + copy + accumulator * (input + head) * is_half
    if plan.schedule == SLICED:
        return logits + grads + accumulator * input + (0 if accumulator and wanted.input else copy)
    return logits + grads + copy + accumulator * head


def describe(sizes: Sizes, plan: Plan, wanted: Wanted) -> str:
    parts = slices(sizes, plan) if plan.schedule == SLICED else chunks(sizes.tokens, plan.most_rows)
    count, length = (1, sizes.tokens) if plan.schedule == KEPT else (len(parts), parts[0].stop)
    rows, columns = (sizes.tokens, length) if plan.schedule == SLICED else (length, sizes.classes)
    return (
        f"Schedule: {plan.schedule}, with the FLOPs of {plan.products(wanted)} matrix products.\n"
        f"It takes the logits in {count:,} of [{rows}, {columns}], "
        f"which hold {rows * padded(columns) * sizes.dtype.itemsize:,} bytes.\n"
        f"With the gradients and their accumulators, its peak is about {peak_bytes(sizes, plan, wanted):,} bytes."
    )


def _even_step(size: int, most: int) -> int:
    count = torch.sym_max((size + most - 1) // most, 1)
    return torch.sym_max((size + count - 1) // count, 1)  # type: ignore[return-value]


def _most_classes(sizes: Sizes, plan: Plan) -> int:
    within = plan.slice_bytes // (torch.sym_max(sizes.tokens, 1) * sizes.dtype.itemsize)
    return torch.sym_max(within, FEWEST_SLICED_CLASSES)  # type: ignore[return-value]
