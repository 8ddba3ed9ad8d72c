"""What the kernels and a loss pass around. What is absent is None, or () inside another record.

A record of operands has an `end`: in a loop or a branch, Triton 3.6 forgets a stride of 1 unless a constant follows it.
"""

from typing import Any, NamedTuple

from tkernels._triton import tl, triton


class LossFn(NamedTuple):
    """A loss's device functions. `stats` is a tuple of tensors with one number for each row.

    Attributes:
        empty: (ROWS, DTYPE) -> the stats of no class.
        of_tile: (tile, label, numbers, FLAGS) -> the stats of each class by itself. One may be a scalar for all.
        merge: (stats, others, numbers, FLAGS) -> the stats with those of [ROWS, any] others. It serves tiles, threads,
            programs and ranks alike.
        finish: (stats, label, numbers, FLAGS) -> (weighted term, unweighted term, *extra outputs), saved. All stats
            but the first are 0 for an ignored row.
        gradient: (tile, on_label, label_weight, saved, factors, numbers, FLAGS) -> the gradients in z, with each term's
            times its factor, and so for each extra output that has a `grad_output`. They must be 0 for an ignored
            row, whose factors are 0.
        stats: How many tensors the stats are.
        before: A LossFn that passes over the rows first, or (). Its `finish` gives only a tuple with some numbers for
            each row, which `of_tile`, `merge` and `finish` then find after the options' numbers. Such rows are split
            only as a linear head's tiles, which then go by twice.
    """

    empty: Any
    of_tile: Any
    merge: Any
    finish: Any
    gradient: Any
    stats: int
    before: Any = ()


class Tile(NamedTuple):
    """[ROWS, COLUMNS] logits z, which are -inf outside `mask`.

    `other` is the second matrix, or a scalar 0. `weights` are the classes', or a scalar 1. `rounded` is z before
    a `Window` has replaced the label's.
    """

    z: Any
    other: Any
    weights: Any
    column: Any
    mask: Any
    cap_grad: Any
    rounded: Any


class Label(NamedTuple):
    """Of each row. `column` is -1 and `weight` 0, unless the label is one of these classes.

    A row is `wanted` unless it is absent or ignored. A `bad` label is in none of these classes, and stops the step
    unless they are only a part of the row.
    """

    column: Any
    logit: Any
    weight: Any
    wanted: Any
    bad: Any


class Rows(NamedTuple):
    """One program's rows: their positions, which exist, the offsets of their first logits, and the call's numbers."""

    row: Any
    live: Any
    first: Any
    label: Any
    numbers: Any


class Reads(NamedTuple):
    """`weights` serves the labels, and `class_weights` the tiles. `numbers` and `divisor` replace floats with tensors.

    `grad_outputs` are those of the extra outputs. The last two are those of a `Window`.
    """

    logits: Any
    other: Any
    labels: Any
    weights: Any
    class_weights: Any
    grad_output: Any
    ignore_index: Any
    numbers: Any
    divisor: Any
    grad_outputs: Any = ()
    first_class: Any = None
    label_logits: Any = None
    end: None = None


class Writes(NamedTuple):
    """`values` would be hidden by Triton's tuple, hence `extra_outputs`. `trailing.py` alone uses the last two."""

    losses: Any
    partials: Any
    partial_counts: Any
    saved: Any
    grads: Any
    extra_outputs: Any = ()
    partial_stats: Any = None
    arrived: Any = None
    end: None = None


class Layout(NamedTuple):
    """
    Attributes:
        form: Whether the logits are "raw", "scaled", "capped", or capped for a "bounded" loss.
        vector, access: As `blocks.matrix` takes them.
        row_per_thread: The class count if a thread reads a row of its own, and else 0. A row's label and logarithm then
            cost one thread, not many.
        mean: What a mean counts: the labels' "weights", the "rows", or "both". With both, the unweighted term has the
            rows as its divisor, and partial sums of its own after the others.
        high_pressure: Whether a thread takes half as many logits of a long row.
        rereads: Whether the gradient needs the logits.
        max_classes: For `trailing.py`, a power of two that bounds the class count.
        checks: False if an earlier launch has looked for bad labels.
    """

    form: str
    vector: int
    access: str
    row_per_thread: int
    mean: str
    saved_count: int
    high_pressure: bool = False
    rereads: bool = True
    one_tile: bool = False
    max_classes: int = 0
    checks: bool = True


@triton.jit
def where_label(on_label, there, elsewhere):
    """`there` in each row's label's column. `on_label` says apart whether a column is in its run, and in its place."""
    in_run, in_place = on_label
    return tl.where(in_run, tl.where(in_place, there, elsewhere), elsewhere)
