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
# Beside a second matrix a class takes five times the bytes, and the chunk has twice the products to amortise.
PAIRED_ROWS = 1024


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
    """
    Attributes:
        one_sweep: Whether the stored slopes lack a factor for each token.
        wide: Whether 16-bit products write float32 logits, so that the slopes need room of their own.
        heads: 2 if a frozen head makes the loss's second matrix.
    """

    schedule: str
    most_rows: int
    slice_bytes: int = SLICE_BYTES
    one_sweep: bool = False
    wide: bool = False
    heads: int = 1

    def products(self, wanted: Wanted) -> int:
        is_repeated = any(wanted) and self.schedule in (SLICED, RECOMPUTED)
        return self.heads * (1 + is_repeated) + wanted.input + wanted.weight


def padded(classes: int) -> int:
    return (classes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def logit_bytes(dtype: torch.dtype, wide: bool = False, heads: int = 1) -> int:
    """What one class of one token takes while it is held."""
    return heads * 4 + dtype.itemsize if wide else heads * dtype.itemsize


def require_budget(memory_budget: float | None) -> None:
    """As far as it can be checked without the head."""
    if memory_budget is not None and arguments.finite_number("memory_budget", memory_budget) <= 0:
        raise ValueError(f"memory_budget must be a positive number of bytes, or None; got {memory_budget}")


def parse_budget(memory_budget: float | None, classes: int, itemsize: int) -> int | None:
    if memory_budget is None:
        return None
    budget = int(arguments.finite_number("memory_budget", memory_budget, "a number of bytes, or None"))
    least = max(padded(classes), 1) * itemsize
    if budget < least:
        raise ValueError(f"memory_budget must be at least {least} bytes, which hold one token's logits; got {budget}")
    return operator.index(budget)


def choose(sizes: Sizes, budget: int | None, reduction: str, wanted: Wanted, can_slice: bool, is_sharded: bool) -> Plan:
    """For a loss."""
    if wanted.weight or wanted.bias:
        return _choose_among_all(sizes, budget, reduction, wanted, can_slice, is_sharded, False)
    return Plan(EARLY if wanted.input else LOSS_ONLY, _most_rows(sizes, budget, 0, False))


def choose_for_values(
    sizes: Sizes, budget: int | None, wanted: Wanted, can_slice: bool, has_one_slope: bool, wide: bool
) -> Plan:
    """For several values a token. Only the one that usually has a gradient, if there is one, can have it early."""
    tokens, in_chunks = sizes.tokens, Plan(LOSS_ONLY, _most_rows(sizes, budget, 0, wide), wide=wide)
    if not any(wanted):
        sliced = _sliced(sizes, budget, in_chunks) if can_slice else None
        return sliced if sliced and _is_lower(sizes, wanted, sliced, in_chunks) else in_chunks
    if wanted.weight or wanted.bias or not has_one_slope:
        return _choose_among_all(sizes, budget, "none", wanted, can_slice, False, wide)
    return _as(KEPT if arguments.surely(tokens <= in_chunks.most_rows) else EARLY, in_chunks)


def choose_for_pairs(sizes: Sizes, budget: int | None, reduction: str, wanted: Wanted, wide: bool, heads: int) -> Plan:
    """For a loss with a second matrix, whose rows cannot be sliced."""
    row_bytes = max(padded(sizes.classes), 1) * logit_bytes(sizes.dtype, wide, heads)
    rows = PAIRED_ROWS if budget is None else operator.index(budget // row_bytes)
    if not (wanted.weight or wanted.bias):
        schedule = EARLY if wanted.input else LOSS_ONLY
    else:
        schedule = KEPT if arguments.surely(sizes.tokens <= rows) else RECOMPUTED if reduction == "none" else EARLY
    return Plan(schedule, rows, wide=wide, heads=heads)


def _most_rows(sizes: Sizes, budget: int | None, by_default: int, wide: bool) -> int:
    within = max(FEWEST_DEFAULT_ROWS, min(by_default, MOST_DEFAULT_ROWS))
    row_bytes = max(padded(sizes.classes), 1) * logit_bytes(sizes.dtype, wide)
    return operator.index(within if budget is None else budget // row_bytes)


def _as(schedule: str, plan: Plan) -> Plan:
    return Plan(schedule, plan.most_rows, wide=plan.wide)


def _sliced(sizes: Sizes, budget: int | None, plan: Plan) -> Plan | None:
    """None if the narrowest slice is over the budget."""
    narrowest = FEWEST_SLICED_CLASSES * sizes.tokens * logit_bytes(sizes.dtype, plan.wide)
    if budget is not None and not arguments.surely(narrowest <= budget):
        return None
    return Plan(SLICED, plan.most_rows, min(budget or SLICE_BYTES, SLICE_BYTES), wide=plan.wide)


def _is_lower(sizes: Sizes, wanted: Wanted, plan: Plan, other: Plan) -> bool:
    return arguments.surely(peak_bytes(sizes, plan, wanted) < peak_bytes(sizes, other, wanted))


def _choose_among_all(
    sizes: Sizes, budget: int | None, reduction: str, wanted: Wanted, can_slice: bool, is_sharded: bool, wide: bool
) -> Plan:
    """Ranks must choose alike whatever their class counts, so a sharded head compares no peaks."""
    tokens, hidden, _, _ = sizes
    # In 16 bits, `hidden` rows of logits are as large as the head's gradient, and twice that as its accumulator.
    kept = Plan(KEPT, _most_rows(sizes, budget, 2 * hidden // (3 if wide else 1), wide), wide=wide)
    best = Plan(RECOMPUTED if reduction == "none" else EARLY, _most_rows(sizes, budget, hidden, wide), wide=wide)
    fits = arguments.surely(tokens <= kept.most_rows)
    if is_sharded:
        return kept if fits else best
    if fits:
        return best if best.schedule == EARLY and _is_lower(sizes, wanted, best, kept) else kept
    sliced = _sliced(sizes, budget, best) if best.schedule == RECOMPUTED and can_slice else None
    best = sliced if sliced and _is_lower(sizes, wanted, sliced, best) else best
    if budget is not None:
        return best
    # The default gives way by half if that saves a product, and by any amount if that saves memory.
    saves_product = reduction == "none" and arguments.surely(2 * tokens <= 3 * kept.most_rows)
    return kept if saves_product or _is_lower(sizes, wanted, kept, best) else best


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
    # torch 2.11 cannot multiply a symbolic size by a bool.
    of_input, of_head = int(wanted.input), int(wanted.weight)
    input, head = tokens * hidden * of_input, classes * hidden * of_head
    logits, grads = logit_bytes(dtype, plan.wide, plan.heads) * rows * padded(columns), own * (input + head)
    # The head's gradient reads a copy of the hidden states, in which ignored tokens are 0.
    copy, accumulator, is_half = own * rows * hidden * of_head, wide * (wide > own), int(dtype == torch.float16)
    if plan.schedule == EARLY:
        sums = (wide if is_half else own) * input + wide * head
        return sums + _larger(logits + copy, grads)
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
        f"which hold {rows * padded(columns) * logit_bytes(sizes.dtype, plan.wide, plan.heads):,} bytes.\n"
        f"With the gradients and their accumulators, its peak is about {peak_bytes(sizes, plan, wanted):,} bytes."
    )


def _even_step(size: int, most: int) -> int:
    count = _larger((size + most - 1) // most, 1)
    return _larger((size + count - 1) // count, 1)


def _most_classes(sizes: Sizes, plan: Plan) -> int:
    within = plan.slice_bytes // (_larger(sizes.tokens, 1) * logit_bytes(sizes.dtype, plan.wide))
    return _larger(within, FEWEST_SLICED_CLASSES)


def _larger(size: int, other: int) -> int:
    """Without a guard on symbolic sizes. Dynamo does that for `max`, and in torch 2.11 refuses sym_max of two ints."""
    return max(size, other) if torch.compiler.is_dynamo_compiling() else torch.sym_max(size, other)  # type: ignore[return-value]
