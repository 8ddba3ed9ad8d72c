from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.flat import has_part, part_lanes
from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile, ends_tile, own_rows
from tkernels.blocks.numerics import acc_scalar, at_least, upcast
from tkernels.blocks.reduction import grad_scale, store_partial, times_grad_output
from tkernels.blocks.strided import addresses, count_tiles
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import Gpu, Problem, clamp
from tkernels.launcher.tilings import MATRIX, block_grid, block_space, config


@triton.jit
def at_label(values, class_stride, row, sizes, label, counts):
    return upcast(tl.load(addresses(values, row, sizes) + label * class_stride, counts, other=1.0))


@triton.jit
def nll_forward(
    values,
    labels,
    weights,
    losses,
    partials,
    partial_counts,
    count,
    sizes,
    classes,
    class_stride,
    ignore_index,
    divisor: tl.float64,
    divisor_pointer,
    FLOOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """-weight[label] * value[label] for each row. With a FLOOR, values are probabilities."""
    total = acc_scalar(0, values[0])
    counted = acc_scalar(0, values[0])
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            row, mask = part_lanes(count, BLOCK, EDGE)
            label, weight, counts, bad = read_labels(labels, weights, row, sizes, mask, classes, ignore_index)
            stop_if(bad, BAD_LABEL)
            likelihood = at_label(values, class_stride, row, sizes, label, counts)
            if FLOOR is not None:
                likelihood = tl.log(at_least(likelihood, FLOOR))
            weight = weight.to(likelihood.dtype)
            loss = tl.where(counts, -weight * likelihood, 0.0)
            if losses is not None:
                tl.store(losses + row, loss, mask)
            total += tl.sum(loss)
            counted += tl.sum(weight)
    if partial_counts is not None:
        tl.store(partial_counts + tl.program_id(0), counted)
        store_partial(partials, total, counted, None)
    elif partials is not None:
        store_partial(partials, total, divisor, divisor_pointer)


@triton.jit
def nll_backward(
    values,
    labels,
    weights,
    grad_output,
    grads,
    rows,
    columns,
    class_stride,
    ignore_index,
    scale: tl.float64,
    divisor: tl.float64,
    divisor_pointer,
    FLOOR: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write each element once: the label's gradient, and 0 elsewhere, with no fill and scatter."""
    row, live, first = own_rows(rows, ROWS)
    label, weight, counts, _ = read_labels(labels, weights, row, rows[1], live, columns[0], ignore_index)
    factor = grad_scale(acc_scalar(scale, grads), divisor, divisor_pointer)
    grad = -weight.to(factor.dtype) * times_grad_output(factor, grad_output, row, rows[1], live)
    if FLOOR is not None:
        grad /= at_least(at_label(values, class_stride, row, rows[1], label, counts), FLOOR)
    grad = grad.to(grads.dtype.element_ty)[:, None]
    elsewhere = tl.zeros_like(grad)
    # Checked in 64 bits, the label can now be compared in the columns' type, which is usually 32.
    hit = tl.where(counts, label, -1).to((tl.program_id(1) + columns[0]).dtype)[:, None]

    for tile in range(tl.program_id(1), count_tiles(columns[0], COLUMNS), tl.num_programs(1)):
        offset, column, mask = body_tile(first, live, columns, tile, COLUMNS, VECTOR, ACCESS)
        tl.store(grads + offset, tl.where(column == hit, grad, elsewhere), mask)
    if ACCESS == "peeled":
        offset, column, mask = ends_tile(first, live, columns, VECTOR)
        tl.store(grads + offset, tl.where(column == hit, grad, elsewhere), mask)


def _gather_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """A gather waits on latency, so a thread takes few rows. Up to 4096 of them still need only one launch."""
    (rows,) = problem.bucket
    block = clamp(rows, 256, 4096) if rows <= 4096 else 1024
    return config(clamp(block // 128, 2, 16), BLOCK=block)


FORWARD = Kernel(
    nll_forward,
    Tiling(block_space(256, 512, 1024, 2048, 4096), _gather_block, block_grid),
    sparse=lambda launch: {"values": launch["count"]},
)
BACKWARD = Kernel(nll_backward, MATRIX, sparse=lambda launch: {"values": launch["rows"][0]})
