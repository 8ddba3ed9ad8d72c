"""The kernels around the matmuls. `state.py` has the maths, and `reference.py` the same steps in torch.

scalar0 and scalar1 are the logits' scale and cap, and scalar2 to scalar4 the `Terms`. A tile's width is its `body`, a
multiple of 16, plus a `tail`, so that all but the tail moves in 128-bit accesses.
"""

from typing import Any, NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.labels import read_labels
from tkernels.blocks.numerics import at_least, log1p, quotient, read_numbers, upcast
from tkernels.blocks.reduction import chained
from tkernels.blocks.softmax import exp_below, scaled, soft_capped
from tkernels.blocks.strided import count_tiles, offsets, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import ceil_div, clamp
from tkernels.launcher.tilings import config
from tkernels.templates.linear_head import state as states
from tkernels.templates.rows.kernels.tiles import read_logits

ELSEWHERE, IGNORED = tl.constexpr(states.ELSEWHERE), tl.constexpr(states.IGNORED)
# The shift of a token that has met no finite logit yet.
LOWEST = tl.constexpr(-3.0e38)


class Side(NamedTuple):
    """A `layer.Span`: its tensor with the sizes and strides of its leading axes, its first row, and any index."""

    pointer: Any
    sizes: Any
    strides: Any
    column_stride: Any
    first: Any
    used: Any
    end: None = None


@triton.jit
def row_starts(side, row, live):
    position = row.to(tl.int64) + side.first
    if side.used is not None:
        position = tl.load(side.used + position, live, other=0)
    return (side.pointer + offsets(position, side.sizes, side.strides))[:, None]


@triton.jit
def copy_rows(source, out, factors, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """It gathers, casts and scales. A value or a factor of 0 gives 0, whatever the other is. `out` may be `source`."""
    row = positions(tl.program_id(0), count, ROWS)
    column = positions(tl.program_id(1), width, COLUMNS)[None, :]
    live = row < count
    mask = live[:, None] & (column < width)
    column = column.to(tl.int64)
    values = upcast(tl.load(row_starts(source, row, live) + column * source.column_stride, mask))
    if factors is not None:
        factor = tl.load(factors[0] + row.to(tl.int64) * factors[1], live).to(values.dtype)[:, None]
        values = tl.where(factor == 0, 0.0, chained(values, factor))
    tl.store(row_starts(out, row, live) + column * out.column_stride, values, mask)


@triton.jit
def adjusted(logit, numbers, CAPPED: tl.constexpr):
    """z, and the cap's gradient at it."""
    z = scaled(logit, numbers[0])
    cap_grad = tl.full((), 1, logit.dtype)
    if CAPPED:
        z, cap_grad = soft_capped(z, numbers[1])
    return z, cap_grad


@triton.jit
def label_logits(
    state, input, head, head_stride, head_column_stride, bias, head_sum, labels, class_weights, ignore_index,
    tokens, hidden, classes, good_labels, scalar0: tl.float64, scalar1: tl.float64, on_device,
    MATMUL_DTYPE: tl.constexpr, CAPPED: tl.constexpr, START: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Starts each token's state. The factors are rounded to the MATMUL_DTYPE, and their sum is not."""
    DTYPE: tl.constexpr = state.logit.dtype.element_ty
    row = positions(tl.program_id(0), tokens, ROWS)
    live = row < tokens
    label, _, counts, bad = read_labels(labels, None, row, (tokens,), live, good_labels, ignore_index)
    stop_if(bad, BAD_LABEL)
    mine = counts & (label < classes)
    of_input = row_starts(input, row, live)
    of_head = head + label[:, None] * head_stride
    dots, sums = tl.zeros((ROWS, COLUMNS), DTYPE), tl.zeros((ROWS, COLUMNS), DTYPE)
    for step in range(count_tiles(hidden, COLUMNS)):
        column = positions(step, hidden, COLUMNS)[None, :]
        inside = column < hidden
        column = column.to(tl.int64)
        x = (
            tl.load(of_input + column * input.column_stride, counts[:, None] & inside, other=0.0)
            .to(MATMUL_DTYPE)
            .to(DTYPE)
        )
        w = tl.load(of_head + column * head_column_stride, mine[:, None] & inside, other=0.0).to(MATMUL_DTYPE).to(DTYPE)
        dots = tl.fma(x, w, dots)
        if head_sum is not None:
            sums += x * tl.load(head_sum + column, inside, other=0.0)
    logit = tl.sum(dots, 1)
    if bias is not None:
        logit += tl.load(bias[0] + label * bias[1], mine, other=0.0).to(MATMUL_DTYPE).to(DTYPE)
    tl.store(state.logit + row, logit, live)
    if state.shift is not None:
        z = adjusted(logit, read_numbers((scalar0, scalar1), on_device, DTYPE, row, live), CAPPED)[0]
        weight = mine.to(DTYPE)
        if class_weights is not None:
            weight = tl.load(class_weights[0] + label * class_weights[1], mine, other=0.0).to(DTYPE)
        tl.store(state.column + row, tl.where(mine, label, tl.where(counts, ELSEWHERE, IGNORED)), live)
        tl.store(state.weight + row, weight, live)
        tl.store(state.logit_sum + row, tl.sum(sums, 1), live)
        tl.store(state.shift + row, tl.where(mine, at_least(z - START, LOWEST), LOWEST), live)
        tl.store(state.others + row, tl.zeros_like(logit), live)


@triton.jit
def own_row(state, first_class, width):
    """This program's row, whether its token counts, and its label's place in the tile, or -1."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.load(state.column + row)
    place = column - first_class
    return row, column != IGNORED, tl.where((column >= 0) & (place >= 0) & (place < width), place, -1).to(tl.int32)


@triton.jit
def rescale(start, count, factor):
    for step in range(count_tiles(count, 1024)):
        place = positions(step, count, 1024)
        tl.store(start + place, upcast(tl.load(start + place, place < count)) * factor, place < count)


@triton.jit
def store_powers(
    source, target, place, end, counts, label, written, shift, others, numbers,
    LAYOUT: tl.constexpr, START: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """One block, after the row's first `written` columns. It gives the shift, `others` under that, and its powers."""
    inside = place < end
    z, cap_grad = read_logits(source + place, inside & counts, numbers, LAYOUT, "evict_first")
    is_other = (place != label) & inside & counts if LAYOUT.form == "bounded" else place != label
    z = tl.where(is_other, z, float("-inf"))
    top = tl.max(z)
    if place.shape[0] == 16:
        # Every warp reads the whole tail, and none may find it overwritten: they must all take the same branch.
        tl.debug_barrier()
    if top - shift > LIMIT:
        # In bfloat16, only a token whose loss is above 27 comes here.
        shrink = exp_below(shift, top - START)
        tl.debug_barrier()
        rescale(target, written, shrink)
        shift, others = top - START, others * shrink
    powers = exp_below(z, shift)
    tl.store(target + place, powers * cap_grad, inside)
    return shift, others, powers


@triton.jit
def tile_powers(
    state, logits, logits_stride, tile, stride, body, tail, first_class, shifts, sums, summed,
    scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, START: tl.constexpr, LIMIT: tl.constexpr, RAGGED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Turns `logits` into powers, in a `tile` that may be the same memory, and notes the `shifts` that they have.

    `sums` has rows of `summed` numbers: what earlier tiles have added up for the input's gradient.
    """
    DTYPE: tl.constexpr = state.shift.dtype.element_ty
    row, counts, label = own_row(state, first_class, body + tail)
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE, row)
    source = logits + row * logits_stride
    target = tile + row * stride
    earlier = tl.load(state.shift + row)
    shift = earlier
    lanes = tl.zeros((COLUMNS,), DTYPE)
    for step in range(count_tiles(body, COLUMNS)):
        place = positions(step, body, COLUMNS)
        shift, lanes, powers = store_powers(
            source, target, place, body, counts, label, step * COLUMNS, shift, lanes, numbers, LAYOUT, START, LIMIT
        )
        lanes += powers
    others = tl.sum(lanes)
    if RAGGED:
        place = body + tl.arange(0, 16)
        shift, others, powers = store_powers(
            source, target, place, body + tail, counts, label, body, shift, others, numbers, LAYOUT, START, LIMIT
        )
        others += tl.sum(powers)
    shrink = exp_below(earlier, shift)
    others = tl.fma(tl.load(state.others + row), shrink, others)
    if sums is not None:
        if shift != earlier:
            rescale(sums + row * summed, summed, shrink)
    # Every warp must have read the state.
    tl.debug_barrier()
    tl.store(state.shift + row, shift)
    tl.store(state.others + row, others)
    tl.store(shifts + row, shift)


@triton.jit
def finish_tokens(
    state, losses, scale, sums, sums_shifts, head, head_stride, head_column_stride, head_sum, hidden,
    scalar0: tl.float64, scalar1: tl.float64, scalar2: tl.float64, scalar3: tl.float64, scalar4: tl.float64, on_device,
    MATMUL_DTYPE: tl.constexpr, CAPPED: tl.constexpr, DEFERS: tl.constexpr, Z_LOSS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each token's loss, the factors of its gradient times `scale`, and from its `sums` the input's gradient."""
    DTYPE: tl.constexpr = state.shift.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    numbers = read_numbers((scalar0, scalar1, scalar2, scalar3, scalar4), on_device, DTYPE, row)
    z_loss, on_target, spread = numbers[2:]
    column, shift, others = tl.load(state.column + row), tl.load(state.shift + row), tl.load(state.others + row)
    z, cap_grad = adjusted(tl.load(state.logit + row), numbers, CAPPED)
    own = exp_below(z, shift)
    counts = column != IGNORED
    total, target = own + others, tl.load(state.weight + row) * on_target
    log_total = tl.log(total)
    neg_log_prob = tl.where(others < own, log1p(quotient(others, own)), (shift - z) + log_total)
    loss = tl.where(target == 0, 0.0 * log_total, target * neg_log_prob)
    lse = z + neg_log_prob
    pull = 0.0 * total
    lse = tl.where(others < own, lse, shift + log_total)
    if head_sum is not None:
        loss = loss + ((1 - on_target) * lse - spread * numbers[0] * tl.load(state.logit_sum + row))
        pull = 1 - on_target
    if Z_LOSS:
        loss, pull = loss + z_loss * lse * lse, pull + 2 * z_loss * lse

    factor = tl.load(scale[0] + row * scale[1]) * numbers[0]
    of_powers = tl.where(counts, factor * quotient(target + pull, total), 0.0)
    at_label = tl.where(counts, factor * cap_grad * quotient(pull * own - target * others, total), 0.0)
    of_all = tl.where(counts, factor * spread, 0.0)
    label_power = -others * cap_grad
    of_states = counts.to(DTYPE)
    if DEFERS:
        # The states' factor also undoes the rounding of the label's term, which is a token's largest.
        rounded = label_power.to(MATMUL_DTYPE).to(DTYPE)
        of_states = tl.where(rounded == 0, of_powers, of_powers * quotient(label_power, rounded))
    tl.store(losses + row, tl.where(counts, loss, 0.0))
    tl.store(state.of_powers + row, of_powers)
    tl.store(state.at_label + row, at_label)
    tl.store(state.of_all + row, of_all)
    tl.store(state.label_power + row, label_power)
    tl.store(state.of_states + row, of_states)

    if sums is not None:
        of_sums = of_powers * exp_below(tl.load(sums_shifts + row), shift)
        for step in range(count_tiles(hidden, COLUMNS)):
            place = positions(step, hidden, COLUMNS)
            inside = place < hidden
            at = sums + row * hidden + place
            w = tl.load(
                head + column * head_stride + place.to(tl.int64) * head_column_stride, inside & (column >= 0), 0.0
            )
            grad = tl.fma(w.to(MATMUL_DTYPE).to(DTYPE), at_label, tl.load(at, inside) * of_sums)
            if head_sum is not None:
                grad -= of_all * tl.load(head_sum + place, inside)
            tl.store(at, grad, inside)


@triton.jit
def place_labels(state, tile, stride, width, first_class, shifts):
    """Readies stored powers whose terms defer. Only a row whose shift has risen since is read."""
    row, _, label = own_row(state, first_class, width)
    stored, shift = tl.load(shifts + row), tl.load(state.shift + row)
    if stored != shift:
        rescale(tile + row * stride, width, exp_below(stored, shift))
        tl.debug_barrier()
    tl.store(tile + row * stride + label, tl.load(state.label_power + row), label >= 0)


@triton.jit
def store_grads(source, target, place, end, counts, label, known, numbers, STORED: tl.constexpr, LAYOUT: tl.constexpr):
    shift, others, of_powers, at_label, of_all = known
    inside = place < end
    if STORED:
        powers = upcast(tl.load(source + place, inside & counts, other=0.0, eviction_policy="evict_first"))
    else:
        z, cap_grad = read_logits(source + place, inside & counts, numbers, LAYOUT, "evict_first")
        # A matmul of another shape may have rounded this logit up, but no power is above the sum of them all.
        powers = tl.minimum(exp_below(z, shift), others) * cap_grad
    tl.store(target + place, tl.where(place == label, at_label, tl.fma(powers, of_powers, -of_all)), inside)


@triton.jit
def tile_grads(
    state, logits, logits_stride, tile, stride, body, tail, first_class, shifts, grad_output,
    scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, RAGGED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradient, from `logits` or, if they come with `shifts`, from stored powers."""
    DTYPE: tl.constexpr = state.shift.dtype.element_ty
    STORED: tl.constexpr = shifts is not None
    row, counts, label = own_row(state, first_class, body + tail)
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE, row)
    shift = tl.load(state.shift + row)
    factor = tl.full((), 1, DTYPE)
    if grad_output is not None:
        factor = tl.load(grad_output[0] + row * grad_output[1]).to(DTYPE)
    of_powers, of_all = chained(tl.load(state.of_powers + row), factor), chained(tl.load(state.of_all + row), factor)
    if STORED:
        of_powers *= exp_below(tl.load(shifts + row), shift)
    at_label = chained(tl.load(state.at_label + row), factor) - of_all
    known = shift, tl.load(state.others + row), of_powers, at_label, of_all
    source, target = logits + row * logits_stride, tile + row * stride
    for step in range(count_tiles(body, COLUMNS)):
        store_grads(source, target, positions(step, body, COLUMNS), body, counts, label, known, numbers, STORED, LAYOUT)
    if RAGGED:
        store_grads(source, target, body + tl.arange(0, 16), body + tail, counts, label, known, numbers, STORED, LAYOUT)


def _one_row_each(*shapes: tuple[int, int]) -> Tiling:
    """For a problem of shape (rows, columns). `shapes` are blocks and their warps, the heuristic's two first."""
    space = [config(warps, COLUMNS=columns) for columns, warps in shapes]
    # More than two float64 values to a thread would spill.
    for_float64 = config(8, COLUMNS=512)
    return Tiling(
        space,
        lambda problem, gpu: for_float64 if problem.dtype.itemsize == 8 else space[problem.shape[1] > 512],
        lambda problem, config, gpu: problem.shape[:1],
        own_space=lambda problem: [for_float64] if problem.dtype.itemsize == 8 else [],
    )


def _in_blocks(splits_columns: bool) -> Tiling:
    """For a problem of shape (rows, columns), with 8 or 16 elements to a thread."""
    widths = (32, 128, 512, 2048)
    space = [config(warps, ROWS=2048 // width, COLUMNS=width) for warps in (8, 4) for width in widths]

    def heuristic(problem: Any, gpu: Any) -> triton.Config:
        return space[clamp((problem.bucket[1].bit_length() - 6) // 2, 0, 3)]

    def grid(problem: Any, config: triton.Config, gpu: Any) -> tuple[int, ...]:
        rows, columns = map(ceil_div, problem.shape, (config.kwargs["ROWS"], config.kwargs["COLUMNS"]))
        return (rows, columns) if splits_columns else (rows,)

    return Tiling(space, heuristic, grid)


def _label_rows(given: Any) -> dict[str, int]:
    return {"head": given["state"].logit.numel() * given["hidden"]}


def _copied(given: Any) -> dict[str, int]:
    return dict.fromkeys(("source.pointer", "out.pointer"), given["count"] * given["width"])


_SWEEP = _one_row_each((512, 2), (2048, 4), (2048, 8), (4096, 4), (4096, 8), (8192, 8))
COPY_ROWS = Kernel(copy_rows, _in_blocks(True), _copied)
LABEL_LOGITS = Kernel(label_logits, _in_blocks(False), _label_rows)
TILE_POWERS = Kernel(tile_powers, _SWEEP, lambda given: {"sums": 0})
FINISH_TOKENS = Kernel(finish_tokens, _one_row_each((512, 2), (1024, 4), (2048, 8)), _label_rows)
PLACE_LABELS = Kernel(
    place_labels,
    Tiling([config(1), config(4)], lambda problem, gpu: config(1), lambda problem, config, gpu: problem.shape[:1]),
    lambda given: {"tile": given["shifts"].numel()},
)
TILE_GRADS = Kernel(tile_grads, _SWEEP)
