"""The steps around the matmuls, by the kernels. `reference.py` has the same functions, and says what they do."""

from typing import Any

import torch
from torch import Tensor

from tkernels._triton import tl
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import operand
from tkernels.launcher.plan import Problem, Variant
from tkernels.templates.linear_head import kernels
from tkernels.templates.linear_head.layer import Layer, Span
from tkernels.templates.linear_head.plan import length
from tkernels.templates.linear_head.state import State, Steps, Terms, range_of
from tkernels.templates.options import number_arguments
from tkernels.templates.rows.batch import Batch, ParsedRowOptions
from tkernels.templates.rows.kernels.records import Layout
from tkernels.templates.rows.triton_backend import form_of


def copy_rows(source: Span, out: Span, factors: Tensor | None = None) -> None:
    count = length(source.rows)
    width = source.tensor.shape[-1]
    given = {"source": _side(source), "out": _side(out), "factors": _for_each(factors, count)}
    _launch(kernels.COPY_ROWS, (count, width), out.tensor, **given, count=count, width=width)


def start(layer: Layer, used: Tensor | None, batch: Batch, state: State, head_sum: Tensor | None) -> None:
    tokens = len(state.logit)
    classes, hidden = layer.weight.shape
    _launch(
        kernels.LABEL_LOGITS,
        (tokens, hidden),
        layer.input,
        state=state,
        input=_side(Span(layer.input, slice(0, tokens), used)),
        **_head(layer, batch.common),
        bias=operand(layer.bias),
        head_sum=head_sum,
        labels=operand(batch.target),
        class_weights=operand(batch.weight),
        ignore_index=batch.common.ignore_index,
        tokens=tokens,
        classes=classes,
        good_labels=batch.good_labels,
        **_numbers(batch.common),
        START=range_of(layer.dtype).start,
    )


def powers(
    state: State,
    logits: Tensor,
    tile: Tensor,
    first_class: int,
    shifts: Tensor,
    sums: Tensor | None,
    common: ParsedRowOptions,
) -> None:
    given = _tile_arguments(state, logits, tile, first_class, shifts, common)
    summed = 0 if sums is None else sums.shape[1]
    start, limit = range_of(tile.dtype)
    _launch(kernels.TILE_POWERS, tile.shape, logits, **given, sums=sums, summed=summed, START=start, LIMIT=limit)


def finish(
    layer: Layer,
    state: State,
    terms: Terms,
    common: ParsedRowOptions,
    scale: Tensor,
    losses: Tensor,
    sums: Tensor | None,
    sums_shifts: Tensor,
    head_sum: Tensor | None,
) -> None:
    slots, on_device = number_arguments([common.logit_scale, common.softcap, *terms])
    _launch(
        kernels.FINISH_TOKENS,
        (len(losses), layer.weight.shape[1]),
        losses,
        state=state,
        losses=losses,
        scale=operand(scale),
        sums=sums,
        sums_shifts=sums_shifts,
        **_head(layer, common),
        head_sum=head_sum,
        **slots,
        on_device=on_device,
        DEFERS=terms.defers(layer.dtype),
        Z_LOSS=terms.z_loss is not None,
    )


def place_labels(state: State, tile: Tensor, first_class: int, shifts: Tensor) -> None:
    given = {"stride": tile.stride(0), "width": tile.shape[1], "first_class": first_class, "shifts": shifts}
    _launch(kernels.PLACE_LABELS, tile.shape, tile, state=state, tile=tile, **given)


def tile_grads(
    state: State,
    logits: Tensor,
    tile: Tensor,
    first_class: int,
    shifts: Tensor | None,
    grad_output: Tensor | None,
    common: ParsedRowOptions,
) -> None:
    given = _tile_arguments(state, logits, tile, first_class, shifts, common)
    _launch(kernels.TILE_GRADS, tile.shape, logits, **given, grad_output=_for_each(grad_output, len(tile)))


def _tile_arguments(
    state: State, logits: Tensor, tile: Tensor, first_class: int, shifts: Tensor | None, common: ParsedRowOptions
) -> dict[str, Any]:
    tail = tile.shape[1] % 16
    return {
        "state": state,
        "logits": logits,
        "logits_stride": logits.stride(0),
        "tile": tile,
        "stride": tile.stride(0),
        "body": tile.shape[1] - tail,
        "tail": tail,
        "first_class": first_class,
        "shifts": shifts,
        **_numbers(common),
        "LAYOUT": Layout(form_of(common, logits.dtype, may_bound=True), 1, "row_major", 0, "weights", 0),
        "RAGGED": tail > 0,
    }


def _numbers(common: ParsedRowOptions) -> dict[str, Any]:
    slots, on_device = number_arguments([common.logit_scale, common.softcap])
    return {"scalar0": slots["scalar0"], "scalar1": slots["scalar1"], "on_device": on_device}


def _head(layer: Layer, common: ParsedRowOptions) -> dict[str, Any]:
    return {
        "head": layer.weight,
        "head_stride": layer.weight.stride(0),
        "head_column_stride": layer.weight.stride(1),
        "hidden": layer.weight.shape[1],
        "MATMUL_DTYPE": getattr(tl, str(layer.dtype).removeprefix("torch.")),
        "CAPPED": common.softcap is not None,
    }


def _side(span: Span) -> kernels.Side:
    tensor = span.tensor
    *strides, column_stride = tensor.stride()
    sizes = tuple(tensor.shape[:-1]) if len(strides) > 1 else (0,)
    return kernels.Side(tensor, sizes, tuple(strides) or (0,), column_stride, span.rows.start, span.used)


def _for_each(factors: Tensor | None, rows: int) -> Any:
    return None if factors is None else operand(factors.expand(rows))


def _launch(kernel: Kernel, shape: tuple[int, ...] | torch.Size, like: Tensor, **arguments: Any) -> None:
    layout = arguments.get("LAYOUT")
    variant = Variant(mode="capped" if layout and layout.form in ("capped", "bounded") else "")
    plan = plan_on(kernel, Problem(tuple(shape), like.dtype, variant), like.device)
    launch_kernel(kernel, plan, like.device, **arguments)


STEPS = Steps(copy_rows, start, powers, finish, place_labels, tile_grads)
