"""Choose when the gradients' two products run, and over which chunks of the tokens."""

from typing import NamedTuple

from tkernels.host import arguments

# No gradient is wanted.
LOSS_ONLY = "loss only"
# All logits fit. The forward turns them into their gradient, and the backward multiplies.
KEPT = "kept"
# The forward multiplies chunk by chunk, and the backward only scales. One number must do for that, or one a token
# if only the input's gradient is wanted.
EARLY = "early"
# Each token has an upstream gradient of its own, so the backward has to build the logits again. It does so in
# the forward's chunks: a product of another shape may round a logit otherwise, and a confident token's p - 1 would
# then no longer cancel.
RECOMPUTED = "recomputed"

# cuBLAS leaves its fast kernels unless every row starts on a 16-byte boundary.
ALIGNMENT = 8
# With fewer rows than this, the products are bound by reading the weight and its gradient.
FEWEST_DEFAULT_ROWS, MOST_DEFAULT_ROWS = 2048, 8192


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class Plan(NamedTuple):
    schedule: str
    most_rows: int


def padded(classes: int) -> int:
    return (classes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def rows_within(memory_budget: float | None, hidden: int, classes: int, itemsize: int) -> int:
    """How many tokens' logits may be held at once. 2 * hidden rows are as large as the weight's accumulator."""
    if memory_budget is None:
        return max(FEWEST_DEFAULT_ROWS, min(2 * hidden, MOST_DEFAULT_ROWS))
    budget = int(arguments.finite_number("memory_budget", memory_budget, "a number of bytes, or None"))
    least = max(padded(classes), 1) * itemsize
    if budget < least:
        raise ValueError(f"memory_budget must be at least {least} bytes, which hold one token's logits; got {budget}")
    return budget // least


def choose(tokens: int, most_rows: int, reduction: str, wanted: Wanted) -> str:
    if not (wanted.weight or wanted.bias):
        return EARLY if wanted.input else LOSS_ONLY
    if tokens <= most_rows:
        return KEPT
    return RECOMPUTED if reduction == "none" else EARLY


def chunks(tokens: int, most_rows: int) -> list[slice]:
    """At least one, and as few as the budget allows. They are equal, so no small one is left over."""
    count = max(-(-tokens // most_rows), 1)
    step = max(-(-tokens // count), 1)
    step = padded(step) if padded(step) <= most_rows else step
    return [slice(start, min(start + step, tokens)) for start in range(0, max(tokens, 1), step)]


def describe(tokens: int, classes: int, itemsize: int, most_rows: int, reduction: str, wanted: Wanted) -> str:
    schedule, parts = choose(tokens, most_rows, reduction, wanted), chunks(tokens, most_rows)
    products, rows = 1 + wanted.input + wanted.weight + (schedule == RECOMPUTED), parts[0].stop
    held = rows * padded(classes) * itemsize
    return (
        f"Schedule: {schedule}, with the FLOPs of {products} matrix products.\n"
        f"It takes the logits in {len(parts):,} of [{rows}, {classes}], and holds {held:,} bytes."
    )
