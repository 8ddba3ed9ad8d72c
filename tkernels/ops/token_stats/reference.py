import math

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch
from tkernels.frames.rows.expression import adjusted
from tkernels.host.arguments import wide
from tkernels.host.blockwise import places
from tkernels.host.fused import value_and_gradient
from tkernels.host.labels import classify
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.token_stats.found import VALUES, Found, Upstreams
from tkernels.ops.token_stats.options import Options, has_several_labels


def values(batch: Batch) -> list[Tensor | None]:
    """The first fields of `Found`, as one expression. If there are `other` logits, the argmax is theirs."""
    found = _values(batch)
    if batch.other is not None and batch.options.argmax:
        of_others = _values(batch._replace(logits=batch.other, options=Options(False, False, False, argmax=True)))
        found[Found._fields.index("argmax")] = of_others[Found._fields.index("argmax")]
    return found


def _values(batch: Batch) -> list[Tensor | None]:
    logits, target, options = batch.logits.to(wide(batch.logits.dtype)), batch.target, batch.options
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
    gaps, classes = z - z.detach().amax(-1, keepdim=True), z.shape[-1]
    listed = torch.where(counts, gaps.gather(-1, torch.where(counts, labels, 0)), -math.inf)
    is_listed = counts.new_zeros((*z.shape[:-1], classes + 1)).scatter(-1, torch.where(counts, labels, classes), True)
    others = torch.where(is_listed[..., :-1], -math.inf, gaps)
    top = others.detach().amax(-1, keepdim=True)
    is_empty = top == -math.inf
    remainder = top + torch.where(is_empty, 0.0, others - top).logsumexp(-1, keepdim=True)
    return torch.cat([listed, torch.where(wanted[..., None], remainder, 0.0)], -1)


def _of_rows(z: Tensor, labels: Tensor | None, options: Options) -> list[Tensor | None]:
    row_max, argmax = z.detach().max(-1)
    is_empty = (row_max == -math.inf) & options.row_max
    safe = torch.where(is_empty[..., None], 0.0, z) if options.row_max else z
    log_p = log_softmax(safe)
    found: dict[str, Tensor] = {}
    if options.log_prob and labels is not None:
        found["log_prob"] = torch.where(is_empty[..., None], -math.inf, log_p.gather(-1, labels))
    if options.entropy:
        found["entropy"] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    if options.logsumexp:
        # Any class's z - log p would do, but only the largest class has all the digits of a confident row.
        top, top_log_p = safe.gather(-1, argmax[..., None])[..., 0], log_p.gather(-1, argmax[..., None])[..., 0]
        found["logsumexp"] = (top - top.detach() if options.row_max else top) - top_log_p
    if options.log_sum_squares:
        gaps = safe.detach() - safe.detach().amax(-1, keepdim=True)
        others = (2 * gaps).exp().scatter(-1, argmax[..., None], 0).sum(-1)
        found["log_sum_squares"] = 2 * log_p.detach().amax(-1) + others.log1p()
    if options.argmax:
        found["argmax"] = torch.where(row_max.isfinite(), argmax, -1)
    if options.mean_logit:
        found["mean_logit"] = z.detach().mean(-1)
    if options.row_max:
        found["row_max"] = row_max.clamp(min=torch.finfo(z.dtype).min)
    return [found.get(name) for name in Found._fields[:VALUES]]


def differentiable_values(batch: Batch, upstreams: Upstreams) -> list[Tensor]:
    """Those that have an upstream gradient."""
    kept = {"row_max": batch.options.row_max, "remainder": batch.options.remainder}
    options = Options(*[upstream is not None for upstream in upstreams], **kept)
    return [value for value in values(batch._replace(options=options))[: len(upstreams)] if value is not None]


def forward(batch: Batch, found: Found) -> None:
    """This and `backward` take a block of rows at a time."""
    for place in places(batch.logits):
        for room, value in zip(found.part(place), values(batch.part(place)), strict=False):
            if room is not None and value is not None:
                room.copy_(value)


def backward(batch: Batch, found: Found, upstreams: Upstreams, grad: Tensor) -> None:
    for place in places(batch.logits):
        grad[place] = _gradient(batch.part(place), [None if x is None else x[place] for x in upstreams])


def tile_backward(batch: Batch, found: Found, upstreams: Upstreams, tile: Batch, grad: Tensor) -> None:
    backward(tile, found, upstreams, grad)


def _gradient(batch: Batch, upstreams: Upstreams) -> Tensor:
    def objective(logits: Tensor) -> Tensor:
        found = differentiable_values(batch._replace(logits=logits), upstreams)
        given = [upstream for upstream in upstreams if upstream is not None]
        return torch.stack([(value * upstream).sum() for value, upstream in zip(found, given, strict=True)]).sum()

    return value_and_gradient(objective, batch.logits, None, 1.0)[1]
