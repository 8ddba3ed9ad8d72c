"""The statistics by the kernels, over whole rows or over a linear head's tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import flatten
from tkernels.launcher.plan import Problem
from tkernels.ops.token_stats import kernels, loss_fn, remainder_kernels
from tkernels.ops.token_stats.kernels import Labels, Strided
from tkernels.ops.token_stats.options import VALUES, StatsOptions, StatsOutputs, has_several_labels
from tkernels.templates.options import number_arguments
from tkernels.templates.rows import RowSpec
from tkernels.templates.rows.batch import Batch
from tkernels.templates.rows.operators import GradOutputs

SPEC = RowSpec(
    "token_stats",
    StatsOptions,
    loss_fn.LOSS_FN,
    saved=3,
    register_pressure=lambda options, dtype: "high" if dtype == torch.float64 or options.log_sum_squares else "medium",
    takes_tiles=True,
)


def forward(batch: Batch, outputs: StatsOutputs) -> None:
    _pick(batch, outputs, batch.logits, 0)
    if _needs_whole_softmax(batch):
        rows = _by_row(batch, outputs, batch)
        SPEC.triton_backend.forward(rows, *_room(batch, outputs), None, outputs[1:VALUES])
    _log_probs(batch, outputs)


def empty_stats(batch: Batch) -> list[Tensor]:
    return SPEC.triton_backend.empty_stats(batch)


def add_stats(batch: Batch, outputs: StatsOutputs, tile: Batch, stats: Tensor) -> None:
    """`batch` has the tile's rows, with all the classes. For a remainder, the tiles must come in order."""
    first_class = _first_class(tile)
    _pick(batch, outputs, tile.logits, first_class)
    if _needs_whole_softmax(batch):
        rows = _by_row(batch, outputs, tile)
        SPEC.triton_backend.add_stats(
            rows._replace(options=rows.options._replace(first_class=float(first_class))), [stats]
        )


def merge(batch: Batch, outputs: StatsOutputs, stats: Sequence[Tensor]) -> None:
    if _needs_whole_softmax(batch):
        SPEC.triton_backend.merge(
            _by_row(batch, outputs, batch), stats, *_room(batch, outputs), None, outputs[1:VALUES]
        )
    _log_probs(batch, outputs)


def backward(batch: Batch, outputs: StatsOutputs, grad_outputs: GradOutputs, tile: Batch, grad: Tensor) -> None:
    """To every other class, several labels are the same as a `grad_output` of the logsumexp."""
    assert outputs.saved is not None
    g, h, s = grad_outputs
    at_labels: Sequence[Tensor] | None = None
    if g is not None and batch.options.remainder:
        at_labels = _gap_grads(batch, outputs, g)
        s = g[..., -1]
        g = h = None
    elif g is not None and has_several_labels(batch):
        *at_labels, s = _label_grads(batch, outputs, g, h, s)
        g = None
    with_grad = batch._replace(options=StatsOptions(*[x is not None for x in (g, h, s)]))
    SPEC.triton_backend.backward(_by_row(with_grad, outputs, tile), outputs.saved, g, 1.0, grad, (h, s))
    if at_labels is not None:
        labels, (grads,) = _iterate(batch, grad)
        _launch(
            kernels.PLACE_GRADS,
            batch,
            columns=at_labels[0],
            grads_at_labels=at_labels[1],
            grads=Strided(grads, grad.stride(-1)),
            tokens=labels.tokens,
            sizes=labels.sizes,
            each=labels.each,
            first_class=_first_class(tile),
            width=tile.classes,
        )


def _label_grads(batch: Batch, outputs: StatsOutputs, g: Tensor, h: Tensor | None, s: Tensor | None) -> list[Tensor]:
    """The labels' columns and gradients, and the logsumexp's `grad_output` that stands for them."""
    labels, (grad_output, of_entropy, of_logsumexp) = _iterate(batch, g, h, s)
    columns, grads, net = g.new_empty(g.shape, dtype=torch.int64), g.new_empty(g.shape), g.new_empty(batch.rows)
    _launch(
        kernels.LABEL_GRADS,
        batch,
        labels=labels,
        picked=outputs.picked,
        saved=outputs.saved,
        of_log_probs=Strided(grad_output, g.stride(-1)),
        of_entropy=of_entropy,
        of_logsumexp=of_logsumexp,
        columns=columns,
        grads_at_labels=grads,
        net=net,
        FLAGS=SPEC.fields.flags(StatsOptions(True, h is not None, True)),
        **_adjustments(batch),
    )
    return [columns, grads, net]


def _first_class(tile: Batch) -> int:
    return 0 if tile.window is None else tile.window.first_class


def _needs_whole_softmax(batch: Batch) -> bool:
    return not batch.options.remainder or any(batch.options[1:VALUES])


def _room(batch: Batch, outputs: StatsOutputs) -> tuple[Tensor | None, Tensor | None]:
    """For the row kernels' log-probabilities, and for what they save."""
    return None if has_several_labels(batch) else outputs.log_prob, None if batch.options.remainder else outputs.saved


def _by_row(batch: Batch, outputs: StatsOutputs, tile: Batch) -> Batch:
    """What the row kernels see of a tile."""
    batch = batch._replace(logits=tile.logits, window=tile.window)
    if batch.target is None or batch.target.ndim < batch.logits.ndim:
        return batch
    common = batch.common._replace(ignore_index=kernels.IGNORED.value)
    options = batch.options._replace(log_prob=False, remainder=False)
    return batch._replace(target=outputs.row_labels, common=common, options=options)


def _pick(batch: Batch, outputs: StatsOutputs, logits: Tensor, first_class: int) -> None:
    if has_several_labels(batch):
        labels, (first,) = _iterate(batch, logits)
        _launch(
            kernels.PICK_LABELS,
            batch,
            labels=labels,
            logits=Strided(first, logits.stride(-1)),
            first_class=first_class,
            width=logits.shape[-1],
            picked=outputs.picked,
            row_labels=outputs.row_labels,
        )
    if batch.options.remainder:
        _remainder_pass(batch, outputs, logits, first_class)


def _remainder_pass(batch: Batch, outputs: StatsOutputs, logits: Tensor, first_class: int) -> None:
    kernel = remainder_kernels.REMAINDER_PASS
    labels, (first,) = _iterate(batch, logits)
    width = logits.shape[-1]
    given = {"logits": Strided(first, logits.stride(-1)), "first_class": first_class, "width": width}
    given |= {"row_labels": outputs.row_labels, "saved": outputs.saved, **_adjustments(batch)}
    plan = plan_on(kernel, Problem((labels.tokens, width), logits.dtype), logits.device)
    launch_kernel(kernel, plan, logits.device, labels=labels, **given)


def _gap_grads(batch: Batch, outputs: StatsOutputs, g: Tensor) -> tuple[Tensor, Tensor]:
    labels, (grad_output,) = _iterate(batch, g)
    columns, grads = g.new_empty(g.shape, dtype=torch.int64), g.new_empty(g.shape)
    given = {
        "picked": outputs.picked,
        "of_gaps": Strided(grad_output, g.stride(-1)),
        "columns": columns,
        "grads_at_labels": grads,
    }
    _launch(remainder_kernels.GAP_GRADS, batch, labels=labels, **given, **_adjustments(batch))
    return columns, grads


def _log_probs(batch: Batch, outputs: StatsOutputs) -> None:
    if batch.options.remainder:
        given = {
            "picked": outputs.picked,
            "saved": outputs.saved,
            "row_labels": outputs.row_labels,
            "gaps": outputs.log_prob,
        }
        _launch(remainder_kernels.REMAINDER_GAPS, batch, labels=_iterate(batch)[0], **given, **_adjustments(batch))
    elif has_several_labels(batch):
        given = {"picked": outputs.picked, "saved": outputs.saved, "log_probs": outputs.log_prob}
        _launch(kernels.LABEL_LOG_PROBS, batch, labels=_iterate(batch)[0], **given, **_adjustments(batch))


def _iterate(batch: Batch, *others: Tensor | None) -> tuple[Labels, list[Any]]:
    """The tokens in their own order, which is that of the buffers."""
    target, rows = batch.target, batch.rows
    assert target is not None
    iteration_space, (first, *operands) = flatten(torch.empty(rows, device="meta"), target, *others, skip=(len(rows),))
    sizes = iteration_space.total, iteration_space.sizes, target.shape[-1], batch.classes
    return Labels(Strided(first, target.stride(-1)), *sizes, batch.common.ignore_index), operands


def _adjustments(batch: Batch) -> dict[str, Any]:
    """The scale and the cap, as the row kernels apply them."""
    slots, on_device = number_arguments([batch.common.logit_scale, batch.common.softcap])
    return {
        "scalar0": slots["scalar0"],
        "scalar1": slots["scalar1"],
        "on_device": on_device,
        "LAYOUT": SPEC.triton_backend.bare_layout(batch),
    }


def _launch(kernel: Kernel, batch: Batch, **arguments: Any) -> None:
    assert batch.target is not None
    each, device = batch.target.shape[-1], batch.logits.device
    plan = plan_on(kernel, Problem((batch.target.numel() // each, each), batch.logits.dtype), device)
    launch_kernel(kernel, plan, device, **arguments)
