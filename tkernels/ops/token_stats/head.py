"""The statistics of a linear layer's logits, by the schedules of `frames.linear_head`.

A token's values have upstream gradients of their own, so nothing can be multiplied in the forward but for a frozen
head: there each token's gradient of its log-probability is stored, and the backward only scales it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.linear_head import Limits, chunked, planner, scaling, sliced
from tkernels.frames.linear_head.backward import linear_head_from_sums
from tkernels.frames.linear_head.chunked import NO_OTHER
from tkernels.frames.linear_head.graph import gradients_with_graph
from tkernels.frames.linear_head.planner import EARLY, KEPT, SLICED, Plan, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_gradients, empty_sums, present, spread
from tkernels.frames.linear_head.tokens import tokens_of
from tkernels.frames.rows.batch import Batch, Common
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved, needs_dispatcher
from tkernels.ops.token_stats import reference
from tkernels.ops.token_stats.found import DIFFERENTIABLE, VALUES, Upstreams, for_backward, used, wanted_values
from tkernels.ops.token_stats.options import Options
from tkernels.ops.token_stats.passes import StatsReader, passes

NO_GRADIENTS = Gradients(None, None, None)


def stats_of(
    layer: Layer, target: Tensor | None, common: Common, options: Options, wide: bool, limits: Limits
) -> list[Tensor]:
    """The values that are wanted, for arguments that have been checked."""
    tokens = tokens_of(layer.input, target, common.ignore_index, limits.skip_ignored)
    layer, target = Layer(tokens.flat(layer.input), *layer[1:]), None if target is None else tokens.flat(target)
    has_gradient = torch.is_grad_enabled() and any(options[:DIFFERENTIABLE])
    wanted = Wanted(*[x is not None and x.requires_grad and has_gradient for x in layer])
    has_one_slope = target is not None and target.ndim == 1 and not options.row_max
    plan = choose(layer, limits.memory_budget, wanted, common.kernels, has_one_slope, wide)
    lifted = plan.schedule == EARLY and layer.input.dtype == torch.float16
    gain = scaling.float16_gain(layer.input, None, common, options, lambda heaviest, *_: heaviest) if lifted else None
    values = wanted_values(_STATS.outputs(*layer, target, gain, plan, wanted, common, options), options)
    return [tokens.restored(value) for value in values]


def choose(
    layer: Layer, memory_budget: int | None, wanted: Wanted, kernels: bool, has_one_slope: bool, wide: bool
) -> Plan:
    sizes, wide = layer.sizes, wide and layer.input.itemsize == 2
    budget = planner.parse_budget(memory_budget, sizes.classes, planner.logit_bytes(sizes.dtype, wide))
    return planner.choose_for_values(sizes, budget, wanted, kernels, has_one_slope, wide)


@Operator
def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor | None,
    gain: Tensor | None,
    plan: Plan,
    wanted: Wanted,
    common: Common,
    options: Options,
) -> Outputs:
    """What is found, and then what the schedule holds: all the logits, or the gradients of the log-probabilities."""
    layer = Layer(input, linear_weight, linear_bias)
    batch = Batch(layer.unread_logits(plan.wide), target, None, 1.0, common, options)
    reader = StatsReader(batch, saves=any(wanted))
    kept = layer.empty_logits(input.shape[0], plan.wide) if plan.schedule == KEPT else None
    sums = empty_sums(layer, wanted, True, False, None) if plan.schedule == EARLY else NO_GRADIENTS
    yield [*reader.found.as_outputs(input), *(present(sums) if kept is None else [kept])]

    if plan.schedule == SLICED:
        for classes, part in sliced.slices(layer, batch, plan):
            reader.read_slice(classes, part)
        return reader.merge_slices()
    room = chunked.empty_slopes(layer, plan) if plan.schedule == EARLY else None
    seed = None if room is None else input.new_ones((), dtype=torch.float32) if gain is None else gain
    for rows, part, slopes in chunked.chunks(layer, NO_OTHER, batch, plan, room, kept):
        reader.read_chunk(rows, part.logits)
        if slopes is not None and seed is not None:
            passes(common).backward(part, reader.found.part(rows), (seed.expand(part.rows), None, None), slopes)
            layer.pull_back(slopes, rows, sums, None)


@Operator
def linear_token_stats_backward(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor | None,
    saved: Tensor,
    picked: Tensor,
    row_labels: Tensor,
    kept: Tensor | None,
    of_log_prob: Tensor | None,
    of_entropy: Tensor | None,
    of_logsumexp: Tensor | None,
    plan: Plan,
    wanted: Wanted,
    common: Common,
    options: Options,
) -> Outputs:
    layer = Layer(input, linear_weight, linear_bias)
    grads = empty_gradients(layer, wanted, (input.dtype,) * 3)
    yield present(grads)

    batch = Batch(layer.unread_logits(plan.wide), target, None, 1.0, common, options)
    found, upstreams = for_backward(saved, picked, row_labels), (of_log_prob, of_entropy, of_logsumexp)

    def of_chunk(rows: slice, part: Batch, slopes: Tensor) -> None:
        passes(common).backward(part, found.part(rows), [None if x is None else x[rows] for x in upstreams], slopes)

    if kept is not None:
        _from_kept(layer, batch._replace(logits=kept), found, upstreams, layer.empty_logits(len(input)), grads)
    elif plan.schedule == SLICED:
        sliced.backward(layer, batch, plan, passes(common).Slopes(batch, found, upstreams).write, grads)
    else:
        chunked.backward(layer, NO_OTHER, batch, plan, of_chunk, grads)


def _from_kept(layer: Layer, batch: Batch, found: Any, upstreams: Upstreams, slopes: Tensor, grads: Gradients) -> None:
    passes(batch.common).backward(batch, found, upstreams, slopes)
    ignored = None if grads.weight is None else ignored_rows(batch.target, batch.common.ignore_index)
    layer.pull_back(slopes, slice(0, None), grads, ignored)


class _Kept:
    """Whether a backward has written its slopes over the logits, so that the next one must build them again."""

    is_spent = False


def _save(outputs: list[Tensor], *call: Any) -> Saved:
    *tensors, plan, wanted, common, options = call
    held = outputs[VALUES:] if plan.schedule in (KEPT, EARLY) else [*outputs[VALUES:], None]
    return (*tensors, *held), (plan, wanted, common, options, _Kept())


def _gradients(upstreams: Upstreams, saved: Sequence[Any], state: Any) -> Gradients:
    (plan, wanted, common, options, kept), layer, (target, gain, *found, held) = state, Layer(*saved[:3]), saved[3:]
    g, *others = upstreams = used(upstreams, options)
    only_g = all(upstream is None for upstream in others)
    if only_g and g is None:
        return NO_GRADIENTS
    if plan.schedule == EARLY and only_g and g is not None:
        factors, ignored = scaling.remaining(g, gain, 1.0), ignored_rows(target, common.ignore_index)
        factors = factors if ignored is None else torch.where(ignored, 0.0, factors)
        return spread(linear_head_from_sums(held, None, None, factors, factors, layer.input.dtype, common), wanted)
    logits = held if plan.schedule == KEPT and not kept.is_spent else None
    call = (*layer, target, *found, logits, *upstreams, plan, wanted, common, options)
    if logits is None or plan.wide or needs_dispatcher(call):
        return spread(linear_token_stats_backward(*call), wanted)
    linear_token_stats_backward.prepare(*call)
    # Through `data`, the logits keep their version, and autograd lets a second backward come here.
    kept.is_spent, logits, grads = True, logits.data, empty_gradients(layer, wanted, (logits.dtype,) * 3)
    _from_kept(layer, Batch(logits, target, None, 1.0, common, options), for_backward(*found), upstreams, logits, grads)
    return grads


def _with_graph(upstreams: Upstreams, saved: Sequence[Any], state: Any) -> Gradients | None:
    (plan, wanted, common, options, _), target = state, saved[3]
    if common.kernels:
        return None
    upstreams = used(upstreams, options)

    def values(logits: Tensor) -> list[Tensor]:
        return reference.differentiable_values(Batch(logits, target, None, 1.0, common, options), upstreams)

    given, ignored = [x for x in upstreams if x is not None], ignored_rows(target, common.ignore_index)
    return gradients_with_graph(values, Layer(*saved[:3]), ignored, plan.wide, given, wanted) if given else NO_GRADIENTS


_STATS = Differentiable(linear_token_stats, _save, _gradients, _with_graph, values=DIFFERENTIABLE)
