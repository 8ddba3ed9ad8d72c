import math

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import places
from tkernels.host.fused import value_and_gradient
from tkernels.host.labels import classify
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.token_stats.options import VALUES, StatsOptions, StatsOutputs, has_several_labels, options_for
from tkernels.templates.rows.autograd_backend import adjusted
from tkernels.templates.rows.batch import Batch
from tkernels.templates.rows.operators import GradOutputs


def values(batch: Batch) -> list[Tensor | None]:
    """The first fields of `StatsOutputs`, as one expression. The argmax goes by the logits as a matmul rounded them."""
    outputs = _values(batch)
    rounded = None if batch.window is None else batch.window.rounded_logits
    if rounded is not None and batch.options.argmax:
        place = StatsOutputs._fields.index("argmax")
        outputs[place] = _values(batch._replace(logits=rounded, options=options_for(["argmax"])))[place]
    return outputs


def _values(batch: Batch) -> list[Tensor | None]:
    logits = batch.logits.to(acc_dtype(batch.logits.dtype))
    target = batch.target
    options = batch.options
    if target is None:
        return _of_rows(adjusted(logits, batch.common), None, options)
    labels = target if has_several_labels(batch) else target[..., None]
    counts, _ = classify(labels, batch.classes, batch.common.ignore_index)
    wanted = counts.any(-1)
    z = adjusted(torch.where(wanted[..., None], logits, 0.0), batch.common)
    log_prob, *others = _of_rows(z, torch.where(counts, labels.long(), 0), options)
    log_prob = None if log_prob is None else torch.where(counts, log_prob, 0.0).reshape(target.shape)
    return [
        _with_remainder(z, labels[..., :-1], counts[..., :-1], wanted) if options.remainder else log_prob,
        *[None if x is None else torch.where(wanted, x, 0.0 if x.is_floating_point() else -1) for x in others],
    ]


def _with_remainder(z: Tensor, labels: Tensor, counts: Tensor, wanted: Tensor) -> Tensor:
    gaps = z - z.detach().amax(-1, keepdim=True)
    classes = z.shape[-1]
    listed = torch.where(counts, gaps.gather(-1, torch.where(counts, labels, 0)), -math.inf)
    is_listed = counts.new_zeros((*z.shape[:-1], classes + 1)).scatter(-1, torch.where(counts, labels, classes), True)
    others = torch.where(is_listed[..., :-1], -math.inf, gaps)
    top = others.detach().amax(-1, keepdim=True)
    is_empty = top == -math.inf
    remainder = top + torch.where(is_empty, 0.0, others - top).logsumexp(-1, keepdim=True)
    return torch.cat([listed, torch.where(wanted[..., None], remainder, 0.0)], -1)


def _of_rows(z: Tensor, labels: Tensor | None, options: StatsOptions) -> list[Tensor | None]:
    row_max, argmax = z.detach().max(-1)
    is_empty = (row_max == -math.inf) & options.row_max
    safe = torch.where(is_empty[..., None], 0.0, z) if options.row_max else z
    log_p = log_softmax(safe)
    outputs: dict[str, Tensor] = {}
    if options.log_prob and labels is not None:
        outputs["log_prob"] = torch.where(is_empty[..., None], -math.inf, log_p.gather(-1, labels))
    if options.entropy:
        outputs["entropy"] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    if options.logsumexp:
        # Any class's z - log p would do, but only the largest class has all the digits of a confident row.
        top, top_log_p = safe.gather(-1, argmax[..., None])[..., 0], log_p.gather(-1, argmax[..., None])[..., 0]
        outputs["logsumexp"] = (top - top.detach() if options.row_max else top) - top_log_p
    if options.log_sum_squares:
        gaps = safe.detach() - safe.detach().amax(-1, keepdim=True)
        others = (2 * gaps).exp().scatter(-1, argmax[..., None], 0).sum(-1)
        outputs["log_sum_squares"] = 2 * log_p.detach().amax(-1) + others.log1p()
    if options.argmax:
        outputs["argmax"] = torch.where(row_max.isfinite(), argmax, -1)
    if options.mean_logit:
        outputs["mean_logit"] = z.detach().mean(-1)
    if options.row_max:
        outputs["row_max"] = row_max.clamp(min=torch.finfo(z.dtype).min)
    return [outputs.get(name) for name in StatsOutputs._fields[:VALUES]]


def differentiable_values(batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
    """Those that have a `grad_output`."""
    kept = {"row_max": batch.options.row_max, "remainder": batch.options.remainder}
    options = StatsOptions(*[grad_output is not None for grad_output in grad_outputs], **kept)
    return [value for value in values(batch._replace(options=options))[: len(grad_outputs)] if value is not None]


def forward(batch: Batch, outputs: StatsOutputs) -> None:
    """This and `backward` take a block of rows at a time."""
    for place in places(batch.logits):
        for room, value in zip(outputs.part(place), values(batch.part(place)), strict=False):
            if room is not None and value is not None:
                room.copy_(value)


def backward(batch: Batch, outputs: StatsOutputs, grad_outputs: GradOutputs, tile: Batch, grad: Tensor) -> None:
    """The tile must be whole rows."""
    for place in places(tile.logits):
        grad[place] = _gradient(tile.part(place), grad_outputs.part(place))


def _gradient(batch: Batch, grad_outputs: GradOutputs) -> Tensor:
    def objective(logits: Tensor) -> Tensor:
        outputs = differentiable_values(batch._replace(logits=logits), grad_outputs)
        given = [grad_output for grad_output in grad_outputs if grad_output is not None]
        return torch.stack(
            [(value * grad_output).sum() for value, grad_output in zip(outputs, given, strict=True)]
        ).sum()

    return value_and_gradient(objective, batch.logits, None, 1.0)[1]
