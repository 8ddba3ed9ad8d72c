"""Bring a loss its operands. A place is the (offset, column, mask) of a tile, from `blocks.matrix`.

A `matrix` is (rows, columns, slots). Tensors with a few numbers for each row are contiguous, and `slots` are a row's
strides in them. Ignored rows are never read: they are masked out of every tile.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile, peel, tile_rows
from tkernels.blocks.numerics import acc_scalar, along_rows, read_numbers, upcast
from tkernels.blocks.reduction import grad_scale, times_grad_output
from tkernels.blocks.softmax import roughly_capped, scaled, soft_capped
from tkernels.blocks.strided import addresses, offsets
from tkernels.templates.rows.kernels.records import Label, Rows, Tile


@triton.jit
def with_few_classes(matrix, LAYOUT: tl.constexpr):
    """As a constant, a small class count removes the work of a tile's empty lanes."""
    rows, columns, slots = matrix
    if LAYOUT.row_per_thread:
        columns = (tl.full((), LAYOUT.row_per_thread, tl.int32), columns[1], columns[2])
    return rows, columns, slots


@triton.jit
def read_label(reads, row, sizes, live, classes, DTYPE: tl.constexpr):
    """All but its logit."""
    zero = tl.zeros(row.shape, DTYPE)
    if reads.labels is not None:
        label, weight, counts, bad = read_labels(
            reads.labels, reads.weights, row, sizes, live, classes, reads.ignore_index, reads.first_class
        )
        return Label(tl.where(counts, label, -1), zero, weight.to(DTYPE), counts | bad, bad)
    else:
        return Label(tl.full(row.shape, -1, tl.int64), zero, zero, live, live & ~live)


@triton.jit
def read_rows(reads, matrix, slots, row_tile, GATHER: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """One GATHER of a label's logit is cheaper than a comparison for every logit."""
    DTYPE: tl.constexpr = acc_scalar(0, reads.logits).dtype
    row, live, first = tile_rows(matrix[0], row_tile, ROWS)
    numbers = read_numbers(slots, reads.numbers, DTYPE, offsets(row, matrix[0][1], matrix[2]), live)
    label = read_label(reads, row, matrix[0][1], live, matrix[1][0], DTYPE)
    if GATHER or reads.label_logits is not None:
        if reads.label_logits is None:
            at_label = reads.logits + first + label.column * matrix[1][2][0]
        else:
            at_label = addresses(reads.label_logits, row, matrix[0][1])
        logit, _ = read_logits(at_label, label.column >= 0, numbers, LAYOUT, "")
        label = Label(label.column, logit, label.weight, label.wanted, label.bad)
    return Rows(row, live, first, label, numbers)


@triton.jit
def read_logits(pointers, mask, numbers, LAYOUT: tl.constexpr, EVICT: tl.constexpr):
    """The logits z and the cap's gradient at them. Raw logits take their -inf from the load, a vector at a time."""
    cap_grad = tl.full((), 1, numbers[0].dtype)
    if LAYOUT.form == "raw":
        z = upcast(tl.load(pointers, mask, other=float("-inf"), eviction_policy=EVICT))
    elif LAYOUT.form == "bounded":
        logit = upcast(tl.load(pointers, mask, other=0.0, eviction_policy=EVICT))
        z, cap_grad = roughly_capped(logit, numbers[0], numbers[1])
    else:
        z = scaled(upcast(tl.load(pointers, mask, other=0.0, eviction_policy=EVICT)), along_rows(numbers[0], pointers))
        if LAYOUT.form == "capped":
            z, cap_grad = soft_capped(z, along_rows(numbers[1], pointers))
        z = tl.where(mask, z, float("-inf"))
    return z, cap_grad


@triton.jit
def place_to_read(matrix, rows, step, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    VECTOR: tl.constexpr = 1 if LAYOUT.row_per_thread else LAYOUT.vector
    ACCESS: tl.constexpr = "column_major" if LAYOUT.row_per_thread else LAYOUT.access
    return body_tile(rows.first, rows.label.wanted, matrix[1], step, COLUMNS, VECTOR, ACCESS)


@triton.jit
def place_to_write(matrix, rows, step, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    ACCESS: tl.constexpr = LAYOUT.access
    return body_tile(rows.first, rows.live, matrix[1], step, COLUMNS, LAYOUT.vector, ACCESS)


@triton.jit
def addresses_in(other, matrix, rows, place):
    """In a second matrix, which is (pointer,) if laid out as the logits, and else (pointer, class stride, ...)."""
    offset, column, _ = place
    if len(other) > 1:
        offset = offsets(rows.row, matrix[0][1], other[2:])[:, None] + column.to(tl.int64) * other[1]
    return other[0] + offset


@triton.jit
def read_tile(reads, matrix, rows, place, LAYOUT: tl.constexpr, EVICT: tl.constexpr):
    offset, column, mask = place
    z, cap_grad = read_logits(reads.logits + offset, mask, rows.numbers, LAYOUT, EVICT)
    rounded = z
    if reads.label_logits is not None:
        z = tl.where(mask & (column == rows.label.column.to(column.dtype)[:, None]), rows.label.logit[:, None], z)
    other = tl.zeros((), z.dtype)
    weights = tl.full((), 1, z.dtype)
    if reads.other is not None:
        other = tl.load(addresses_in(reads.other, matrix, rows, place), mask).to(z.dtype)
    if reads.class_weights is not None:
        pointer, stride, classes = reads.class_weights
        weights = tl.load(pointer + column.to(tl.int64) * stride, column < classes).to(z.dtype)
    return Tile(z, other, weights, column, mask, cap_grad, rounded)


@triton.jit
def read_again(reads, matrix, rows, place, LAYOUT: tl.constexpr):
    """A tile for the gradient, which reads it for the last time, or not at all."""
    if LAYOUT.rereads:
        return read_tile(reads, matrix, rows, place, LAYOUT, "evict_first")
    else:
        one = tl.full((), 1, rows.numbers[0].dtype)
        z = tl.zeros(place[2].shape, one.dtype)
        return Tile(z, 0 * one, one, place[1], place[2], one, z)


@triton.jit
def read_factor(grad_output, matrix, rows, scale, divisor, divisor_pointer):
    factor = grad_scale(scale.to(rows.numbers[0].dtype) * rows.numbers[0], divisor, divisor_pointer)
    wanted = rows.label.wanted
    return tl.where(wanted, times_grad_output(factor, grad_output, rows.row, matrix[0][1], wanted), 0.0)


@triton.jit
def read_factors(reads, matrix, rows, scale, divisor, LAYOUT: tl.constexpr):
    """The chain rule's, for the weighted term, the unweighted one, and each extra output that may have a gradient."""
    factor = read_factor(reads.grad_output, matrix, rows, scale, divisor, reads.divisor)
    if LAYOUT.mean == "both":
        factors = factor, read_factor(reads.grad_output, matrix, rows, scale, divisor, reads.divisor + 1)
    else:
        factors = factor, factor
    for index in tl.static_range(len(reads.grad_outputs)):
        if len(reads.grad_outputs[index]):
            factors += (read_factor(reads.grad_outputs[index], matrix, rows, scale, divisor, reads.divisor),)
        else:
            factors += (tl.zeros_like(factor),)
    return factors


@triton.jit
def locate(column, label, RUN: tl.constexpr):
    """The `on_label` of a tile, in which a thread's columns come in aligned runs of RUN.

    Comparing the run apart from the place in it takes a few registers, where columns would take one for each logit.
    """
    # Checked in 64 bits, a label can be compared in the columns' type, which is usually 32.
    label = label.to(column.dtype)[:, None]
    LAST: tl.constexpr = RUN - 1
    return (column | LAST) == (label | LAST), (column & LAST) == (label & LAST)


@triton.jit
def everywhere(ON_LABEL: tl.constexpr, tile):
    """The `on_label` of a tile that has only labels, or none."""
    known = tl.full(tile.z.shape, ON_LABEL, tl.int1)
    return known, known


@triton.jit
def place_of_labels(matrix, rows, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    """Of those that lie in this program's share of the tiles."""
    column, classes, stride = rows.label.column[:, None], matrix[1][0], matrix[1][2][0]
    head, body = peel(rows.first[:, None], classes, LAYOUT.vector) if LAYOUT.access == "peeled" else (0, classes)
    lane = column - head
    mine = (lane >= 0) & (lane < body) & (lane // COLUMNS % tl.num_programs(1) == tl.program_id(1))
    return rows.first[:, None] + column * stride, column, mine
