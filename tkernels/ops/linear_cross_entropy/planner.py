"""Choose when the gradients' two products run, and over which tiles of the [tokens, classes] logits."""

from typing import NamedTuple

from tkernels.ops import arguments

# No gradient is wanted.
LOSS_ONLY = "loss only"
# All logits fit. The forward turns them into their gradient, and the backward multiplies.
KEPT = "kept"
# The forward multiplies chunk by chunk, and the backward only scales. One number must do for that, or one a token
# if only the input's gradient is wanted.
EARLY = "early"
# Each token has an upstream gradient of its own, so the backward has to build the logits again.
RECOMPUTED = "recomputed"

# cuBLAS leaves its fast kernels unless every row starts on a 16-byte boundary.
ALIGNMENT = 8
# With fewer rows than this, the products are bound by reading the weight and its gradient.
FEWEST_DEFAULT_ROWS, MOST_DEFAULT_ROWS = 2048, 8192


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool


class Tile(NamedTuple):
    rows: slice
    classes: slice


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


def chunks(tokens: int, classes: int, most_rows: int) -> list[Tile]:
    return [Tile(rows, slice(0, classes)) for rows in _equal_parts(tokens, most_rows)]


def recomputed_tiles(tokens: int, classes: int, most_rows: int) -> list[Tile]:
    """Cut the longer axis. Slices of the classes write each part of the weight's gradient once."""
    widest = most_rows * padded(classes) // max(tokens, 1) // ALIGNMENT * ALIGNMENT
    if tokens >= classes or widest == 0:
        return chunks(tokens, classes, most_rows)
    return [Tile(slice(0, tokens), part) for part in _equal_parts(classes, widest)]


def describe(tokens: int, classes: int, itemsize: int, most_rows: int, reduction: str, wanted: Wanted) -> str:
    schedule = choose(tokens, most_rows, reduction, wanted)
    products = 1 + wanted.input + wanted.weight + (schedule == RECOMPUTED)
    passes = {"forward": chunks(tokens, classes, most_rows)}
    if schedule == RECOMPUTED:
        passes["backward"] = recomputed_tiles(tokens, classes, most_rows)
    lines = [f"Schedule: {schedule}, with the FLOPs of {products} matrix products."]
    for name, tiles in passes.items():
        rows, columns = tiles[0].rows.stop, tiles[0].classes.stop
        held = rows * padded(columns) * itemsize
        lines.append(f"The {name} takes the logits in {len(tiles):,} of [{rows}, {columns}], and holds {held:,} bytes.")
    return "\n".join(lines)


def _equal_parts(size: int, most: int) -> list[slice]:
    """As few as `most` allows, so that no small remainder is left, and aligned if `most` has room. Never none."""
    count = max(-(-size // most), 1)
    step = max(-(-size // count), 1)
    step = padded(step) if padded(step) <= most else step
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]
