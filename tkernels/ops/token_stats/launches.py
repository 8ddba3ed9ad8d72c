"""The passes by the kernels, over whole rows or over slices of the classes."""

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


def partial_stats(batch: Batch, found: Found, classes: slice, part: Batch) -> Tensor:
    """The slice from class 0 comes first."""
    _pick(batch, found, part.logits, classes.start)
    if not _needs_whole_softmax(batch):
        return part.logits.new_empty(0)
    rows = _by_row(batch, found, part)
    return ROWS.partial_stats(rows._replace(options=rows.options._replace(first_class=float(classes.start))))


def merge(batch: Batch, found: Found, stats: Tensor) -> None:
    if _needs_whole_softmax(batch):
        ROWS.merge(_by_row(batch, found, batch), stats, *_room(batch, found), None, found[1:VALUES])
    _log_probs(batch, found)


def backward(batch: Batch, found: Found, upstreams: Upstreams, grad: Tensor) -> None:
    Slopes(batch, found, upstreams).write(slice(0, batch.classes), batch, grad)


class Slopes:
    """Works out once what the slices of a gradient share."""

    def __init__(self, batch: Batch, found: Found, upstreams: Upstreams) -> None:
        (g, h, s), self._found = upstreams, found
        self._at_labels: tuple[Tensor, Tensor] | None = None
        if g is not None and batch.options.remainder:
            self._at_labels, s = _gap_slopes(batch, found, g), g[..., -1]
            g = h = None
        elif g is not None and has_several_labels(batch):
            labels, (upstream, of_entropy, of_logsumexp) = _walk(batch, g, h, s)
            self._at_labels, s = (
                (g.new_empty(g.shape, dtype=torch.int64), g.new_empty(g.shape)),
                g.new_empty(batch.rows),
            )
            _launch(
                kernels.LABEL_SLOPES,
                batch,
                labels=labels,
                picked=found.picked,
                saved=found.saved,
                of_log_probs=Strided(upstream, g.stride(-1)),
                of_entropy=of_entropy,
                of_logsumexp=of_logsumexp,
                columns=self._at_labels[0],
                found=self._at_labels[1],
                net=s,
                FLAGS=TOKEN_STATS.fields.flags(Options(True, h is not None, True)),
                **_adjustments(batch),
            )
            g = None
        self._batch, self._upstreams = batch._replace(options=Options(*[x is not None for x in (g, h, s)])), (g, h, s)

    def write(self, classes: slice, part: Batch, grad: Tensor) -> None:
        assert self._found.saved is not None
        g, *others = self._upstreams
        ROWS.backward(_by_row(self._batch, self._found, part), self._found.saved, g, 1.0, grad, others)
        if self._at_labels is not None:
            labels, (grads,) = _walk(self._batch, grad)
            _launch(
                kernels.PLACE_SLOPES,
                self._batch,
                columns=self._at_labels[0],
                found=self._at_labels[1],
                grads=Strided(grads, grad.stride(-1)),
                tokens=labels.tokens,
                sizes=labels.sizes,
                each=labels.each,
                first_class=classes.start,
                width=part.classes,
            )


def _needs_whole_softmax(batch: Batch) -> bool:
    return not batch.options.remainder or any(batch.options[1:VALUES])


def _room(batch: Batch, found: Found) -> tuple[Tensor | None, Tensor | None]:
    """For the row kernels' log-probabilities, and for what they save."""
    return None if has_several_labels(batch) else found.log_prob, None if batch.options.remainder else found.saved


def _by_row(batch: Batch, found: Found, part: Batch) -> Batch:
    """What the row kernels see of `part`, which may be a slice that another loss has made."""
    if not has_several_labels(batch):
        common = batch.common._replace(ignore_index=part.common.ignore_index)
        return batch._replace(logits=part.logits, target=part.target, common=common)
    common = batch.common._replace(ignore_index=kernels.IGNORED.value)
    options = batch.options._replace(log_prob=False, remainder=False)
    return batch._replace(logits=part.logits, target=found.row_labels, common=common, options=options)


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
