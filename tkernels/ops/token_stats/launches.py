"""The passes by the kernels, over whole rows or over a linear head's tiles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.options import number_arguments
from tkernels.frames.rows.batch import Batch
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import flatten
from tkernels.launcher.plan import Problem
from tkernels.ops.token_stats import kernels, remainder_kernels
from tkernels.ops.token_stats.found import VALUES, Found, Upstreams
from tkernels.ops.token_stats.kernels import Labels, Strided
from tkernels.ops.token_stats.options import Options, has_several_labels
from tkernels.ops.token_stats.passes import TOKEN_STATS

ROWS = TOKEN_STATS.launches


def forward(batch: Batch, found: Found) -> None:
    _pick(batch, found, batch.logits, 0)
    if _needs_whole_softmax(batch):
        rows = _by_row(batch, found, batch)
        ROWS.forward(rows, *_room(batch, found), None, found[1:VALUES])
    _log_probs(batch, found)


empty_stats = ROWS.empty_stats


def add_stats(batch: Batch, found: Found, tile: Batch, stats: Tensor) -> None:
    """`batch` has the tile's rows, with all the classes. For a remainder, the tiles must come in order."""
    first_class = _first_class(tile)
    _pick(batch, found, tile.logits, first_class)
    if _needs_whole_softmax(batch):
        rows = _by_row(batch, found, tile)
        ROWS.add_stats(rows._replace(options=rows.options._replace(first_class=float(first_class))), [stats])


def merge(batch: Batch, found: Found, stats: Sequence[Tensor]) -> None:
    if _needs_whole_softmax(batch):
        ROWS.merge(_by_row(batch, found, batch), stats, *_room(batch, found), None, found[1:VALUES])
    _log_probs(batch, found)


def backward(batch: Batch, found: Found, upstreams: Upstreams, grad: Tensor) -> None:
    tile_backward(batch, found, upstreams, batch, grad)


def tile_backward(batch: Batch, found: Found, upstreams: Upstreams, tile: Batch, grad: Tensor) -> None:
    """To every other class, several labels are the same as an upstream gradient of the logsumexp."""
    assert found.saved is not None
    g, h, s = upstreams
    at_labels: Sequence[Tensor] | None = None
    if g is not None and batch.options.remainder:
        at_labels, s = _gap_slopes(batch, found, g), g[..., -1]
        g = h = None
    elif g is not None and has_several_labels(batch):
        *at_labels, s = _label_slopes(batch, found, g, h, s)
        g = None
    with_grad = batch._replace(options=Options(*[x is not None for x in (g, h, s)]))
    ROWS.backward(_by_row(with_grad, found, tile), found.saved, g, 1.0, grad, (h, s))
    if at_labels is not None:
        labels, (grads,) = _walk(batch, grad)
        _launch(
            kernels.PLACE_SLOPES,
            batch,
            columns=at_labels[0],
            found=at_labels[1],
            grads=Strided(grads, grad.stride(-1)),
            tokens=labels.tokens,
            sizes=labels.sizes,
            each=labels.each,
            first_class=_first_class(tile),
            width=tile.classes,
        )


def _label_slopes(batch: Batch, found: Found, g: Tensor, h: Tensor | None, s: Tensor | None) -> list[Tensor]:
    """The labels' columns and slopes, and the upstream gradient that stands for them."""
    labels, (upstream, of_entropy, of_logsumexp) = _walk(batch, g, h, s)
    columns, slopes, net = g.new_empty(g.shape, dtype=torch.int64), g.new_empty(g.shape), g.new_empty(batch.rows)
    _launch(
        kernels.LABEL_SLOPES,
        batch,
        labels=labels,
        picked=found.picked,
        saved=found.saved,
        of_log_probs=Strided(upstream, g.stride(-1)),
        of_entropy=of_entropy,
        of_logsumexp=of_logsumexp,
        columns=columns,
        found=slopes,
        net=net,
        FLAGS=TOKEN_STATS.fields.flags(Options(True, h is not None, True)),
        **_adjustments(batch),
    )
    return [columns, slopes, net]


def _first_class(tile: Batch) -> int:
    return 0 if tile.window is None else tile.window.first_class


def _needs_whole_softmax(batch: Batch) -> bool:
    return not batch.options.remainder or any(batch.options[1:VALUES])


def _room(batch: Batch, found: Found) -> tuple[Tensor | None, Tensor | None]:
    """For the row kernels' log-probabilities, and for what they save."""
    return None if has_several_labels(batch) else found.log_prob, None if batch.options.remainder else found.saved


def _by_row(batch: Batch, found: Found, tile: Batch) -> Batch:
    """What the row kernels see of a tile."""
    batch = batch._replace(logits=tile.logits, window=tile.window)
    if batch.target is None or batch.target.ndim < batch.logits.ndim:
        return batch
    common = batch.common._replace(ignore_index=kernels.IGNORED.value)
    options = batch.options._replace(log_prob=False, remainder=False)
    return batch._replace(target=found.row_labels, common=common, options=options)


def _pick(batch: Batch, found: Found, logits: Tensor, first_class: int) -> None:
    if has_several_labels(batch):
        labels, (first,) = _walk(batch, logits)
        _launch(
            kernels.PICK_LABELS,
            batch,
            labels=labels,
            logits=Strided(first, logits.stride(-1)),
            first_class=first_class,
            width=logits.shape[-1],
            picked=found.picked,
            row_labels=found.row_labels,
        )
    if batch.options.remainder:
        _sweep_remainder(batch, found, logits, first_class)


def _sweep_remainder(batch: Batch, found: Found, logits: Tensor, first_class: int) -> None:
    kernel, (labels, (first,)), width = remainder_kernels.SWEEP_REMAINDER, _walk(batch, logits), logits.shape[-1]
    given = {"logits": Strided(first, logits.stride(-1)), "first_class": first_class, "width": width}
    given |= {"row_labels": found.row_labels, "saved": found.saved, **_adjustments(batch)}
    plan = plan_on(kernel, Problem((labels.tokens, width), logits.dtype), logits.device)
    launch_kernel(kernel, plan, logits.device, labels=labels, **given)


def _gap_slopes(batch: Batch, found: Found, g: Tensor) -> tuple[Tensor, Tensor]:
    labels, (upstream,) = _walk(batch, g)
    columns, slopes = g.new_empty(g.shape, dtype=torch.int64), g.new_empty(g.shape)
    given = {"picked": found.picked, "of_gaps": Strided(upstream, g.stride(-1)), "columns": columns, "found": slopes}
    _launch(remainder_kernels.GAP_SLOPES, batch, labels=labels, **given, **_adjustments(batch))
    return columns, slopes


def _log_probs(batch: Batch, found: Found) -> None:
    if batch.options.remainder:
        given = {"picked": found.picked, "saved": found.saved, "row_labels": found.row_labels, "gaps": found.log_prob}
        _launch(remainder_kernels.REMAINDER_GAPS, batch, labels=_walk(batch)[0], **given, **_adjustments(batch))
    elif has_several_labels(batch):
        given = {"picked": found.picked, "saved": found.saved, "log_probs": found.log_prob}
        _launch(kernels.LABEL_LOG_PROBS, batch, labels=_walk(batch)[0], **given, **_adjustments(batch))


def _walk(batch: Batch, *others: Tensor | None) -> tuple[Labels, list[Any]]:
    """The tokens in their own order, which is that of the buffers."""
    target, rows = batch.target, batch.rows
    assert target is not None
    walk, (first, *operands) = flatten(torch.empty(rows, device="meta"), target, *others, skip=(len(rows),))
    sizes = walk.total, walk.sizes, target.shape[-1], batch.classes
    return Labels(Strided(first, target.stride(-1)), *sizes, batch.common.ignore_index), operands


def _adjustments(batch: Batch) -> dict[str, Any]:
    """The scale and the cap, as the row kernels apply them."""
    slots, on_device = number_arguments([batch.common.logit_scale, batch.common.softcap])
    return {"n0": slots["n0"], "n1": slots["n1"], "on_device": on_device, "LAYOUT": ROWS.bare_layout(batch)}


def _launch(kernel: Kernel, batch: Batch, **arguments: Any) -> None:
    assert batch.target is not None
    each, device = batch.target.shape[-1], batch.logits.device
    plan = plan_on(kernel, Problem((batch.target.numel() // each, each), batch.logits.dtype), device)
    launch_kernel(kernel, plan, device, **arguments)
