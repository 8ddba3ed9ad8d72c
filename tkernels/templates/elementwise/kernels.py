from typing import Any, NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.checks import stop_if
from tkernels.blocks.flat import has_part, part_lanes
from tkernels.blocks.numerics import acc_scalar, read_numbers, upcast
from tkernels.blocks.reduction import grad_scale, store_partial, times_grad_output
from tkernels.blocks.strided import addresses, load
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.tilings import STREAMING
from tkernels.templates.elementwise.one_hot import COUNTERS, read_one_hot


class Reads(NamedTuple):
    """Operands of `blocks.strided`, the tensors that replace numbers, and a custom loss's bools as constants."""

    input: Any
    target: Any
    other: Any
    weight: Any
    grad_output: Any
    numbers: Any
    divisor: Any
    flags: Any
    # In a branch, Triton 3.6 forgets a stride of 1 unless a constant follows it.
    end: None = None


class Writes(NamedTuple):
    """All are dense pointers but `grads`, which is an operand."""

    losses: Any
    partials: Any
    partial_counts: Any
    local_grads: Any
    grads: Any
    end: None = None


class Layout(NamedTuple):
    """`min_classes` is a power of two at most the class count, or 0 unless the classes are the walk's last axis.

    `complaint` is what a bad target stops the step with, or empty in a pass that need not look.
    """

    width: int
    complaint: str
    has_labels: bool
    min_classes: int
    is_custom: bool


@triton.jit
def pack_grad(local_grad):
    """-1, 0, 1 and NaN all survive in the high byte of a float16."""
    return (local_grad.to(tl.float16).to(tl.uint16, bitcast=True) >> 8).to(tl.uint8)


@triton.jit
def unpack_grad(byte):
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def read_elements(operand, position, sizes, mask, WIDTH: tl.constexpr, ACC: tl.constexpr):
    """A thread loads whole vectors, so it already holds an element's four numbers, and splitting them is free."""
    values = load(operand, position, sizes, mask)
    # A large integer would lose digits on its way to float64 through float32.
    values = values.to(ACC) if values.dtype.is_int() else upcast(values)
    if WIDTH == 1:
        return values
    else:
        even, odd = values.reshape(values.shape[0] // 4, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        return first, second, third, fourth


@triton.jit
def interleaved(columns):
    if len(columns) == 1:
        return columns[0]
    else:
        return tl.join(tl.join(columns[0], columns[2]), tl.join(columns[1], columns[3])).reshape(
            4 * columns[0].shape[0]
        )


@triton.jit
def elementwise(
    reads, writes, labels, iteration_space,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64,
    scale: tl.float64, divisor: tl.float64,
    LOSS_FN: tl.constexpr, IS_BAD: tl.constexpr, FLAGS: tl.constexpr, LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One pass that stores whichever of the `writes` it is given. An element takes up WIDTH positions."""
    WIDTH: tl.constexpr = LAYOUT.width
    MIN_CLASSES: tl.constexpr = LAYOUT.min_classes
    SKIPS: tl.constexpr = LAYOUT.has_labels or reads.weight is not None
    COMPLAINT: tl.constexpr = LAYOUT.complaint
    count, sizes, element_sizes = iteration_space
    total = acc_scalar(0, reads.input[0])
    counted = tl.zeros((), tl.int32)
    numbers = read_numbers((scalar0, scalar1, scalar2, scalar3, scalar4), reads.numbers, total.dtype)
    if LAYOUT.has_labels:
        if labels.counts is not None:
            divisor = tl.sum(tl.load(labels.counts + tl.arange(0, COUNTERS))) * labels.classes
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            element, live = part_lanes(count, BLOCK, EDGE, WIDTH)
            input = read_elements(reads.input, position, sizes, mask, WIDTH, total.dtype)
            wanted = live
            if not LAYOUT.has_labels:
                target = read_elements(reads.target, position, sizes, mask, WIDTH, total.dtype)
            else:
                start = count // 16 * 16 if EDGE else (tl.program_id(0) + 0 * count) * BLOCK
                target, wanted, bad = read_one_hot(
                    reads.target, labels, start, position, iteration_space, mask, MIN_CLASSES
                )
            if LAYOUT.is_custom:
                # A user's function may give a constant, or another type.
                terms = LOSS_FN(input, target.to(input.dtype), *numbers, *reads.flags)
                tl.static_assert(not isinstance(terms, tl.tensor), "a loss's kernel must return the loss and its grad")
                loss, local_grad = terms
                loss = (tl.zeros_like(input) + loss).to(input.dtype)
                local_grad = (tl.zeros_like(input) + local_grad).to(input.dtype)
            elif reads.other is None:
                loss, local_grad = LOSS_FN(input, target, *numbers, FLAGS)
            else:
                other = read_elements(reads.other, position, sizes, mask, WIDTH, total.dtype)
                loss, local_grad = LOSS_FN(input, target, *numbers, FLAGS, other)
            if writes.partial_counts is not None:
                counted += tl.sum(wanted.to(tl.int32))
            if writes.local_grads is not None:
                tl.store(
                    writes.local_grads + position,
                    pack_grad(tl.where(wanted, local_grad, 0.0) if SKIPS else local_grad),
                    mask,
                )

            local_grads = (local_grad,) if WIDTH == 1 else local_grad
            if reads.weight is not None:
                weight = load(reads.weight, element, element_sizes, live).to(loss.dtype)
                loss = weight * loss
                local_grads = [weight * x for x in local_grads]
                wanted &= weight != 0
            if COMPLAINT != "":
                stop_if(wanted & (bad if LAYOUT.has_labels else IS_BAD(target)), COMPLAINT)
            if writes.grads is not None:
                factor = grad_scale(scale.to(loss.dtype), divisor, reads.divisor)
                factor = times_grad_output(factor, reads.grad_output, element, element_sizes, live)
                local_grads = [x * factor for x in local_grads]
                if SKIPS:
                    local_grads = [tl.where(wanted, x, 0.0) for x in local_grads]
                tl.store(addresses(writes.grads, position, sizes), interleaved(local_grads), mask)
            if writes.losses is not None:
                tl.store(writes.losses + element, tl.where(wanted, loss, 0.0) if SKIPS else loss, live)
            total += tl.sum(tl.where(wanted, loss, 0.0))
    if writes.partial_counts is not None:
        tl.store(writes.partial_counts + tl.program_id(0), counted.to(total.dtype))
        store_partial(writes.partials, total, counted.to(total.dtype), None)
    elif writes.partials is not None:
        store_partial(writes.partials, total, divisor, reads.divisor)


@triton.jit
def from_byte_grads(
    local_grads, weights, grad_output, grads, count, sizes, divisor: tl.float64, divisor_pointer, BLOCK: tl.constexpr
):
    """The backward reads one saved byte in place of the input and the target."""
    factor = grad_scale(acc_scalar(1, grads), divisor, divisor_pointer)
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            local_grad = unpack_grad(tl.load(local_grads + position, mask)).to(factor.dtype)
            scale = times_grad_output(factor, grad_output, position, sizes, mask)
            if weights is None:
                grad = local_grad * scale
            else:
                weight = load(weights, position, sizes, mask).to(factor.dtype)
                grad = tl.where(weight == 0, 0.0, weight * local_grad * scale)
            tl.store(grads + position, grad, mask)


FROM_BYTE_GRADS = Kernel(from_byte_grads, STREAMING)
