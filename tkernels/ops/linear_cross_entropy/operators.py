"""The schedules of `planner.py`, around the passes of cross entropy on either backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.operator import Differentiable, Kept, Operator, Outputs
from tkernels.host.reduction import reduce
from tkernels.ops.cross_entropy import reference
from tkernels.ops.cross_entropy.operators import passes
from tkernels.ops.cross_entropy.options import Batch, Options
from tkernels.ops.linear_cross_entropy import planner, scaling
from tkernels.ops.linear_cross_entropy.planner import EARLY, KEPT, LOSS_ONLY, RECOMPUTED, Wanted
from tkernels.ops.linear_cross_entropy.products import Gradients, Layer, ignored_rows, scale_rows
from tkernels.ops.linear_cross_entropy.sums import empty_gradients, empty_sums, present, settle, spread


@Operator
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    divisor_tensor: Tensor | None,
    gain: Tensor | None,
    schedule: str,
    most_rows: int,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    options: Options,
) -> Outputs:
    """The loss, then what the schedule holds for the backward."""
    layer, tokens = Layer(input, linear_weight, linear_bias), input.shape[0]
    losses = input.new_empty(tokens, dtype=wide(input.dtype))
    loss = losses if options.reduction == "none" else losses.new_empty(())
    held: list[Tensor] = []
    if schedule == KEPT:
        held = [layer.empty_logits(tokens)]
    elif schedule == RECOMPUTED:
        held = [losses.new_empty((tokens, 3))]
    elif schedule == EARLY:
        sums = empty_sums(layer, Wanted(for_input, for_weight, for_bias), gain is not None, True, options)
        held = present(sums)
    yield [loss, *held]

    chunks = planner.chunks(tokens, most_rows)
    workspace = held[0] if schedule == KEPT else layer.empty_logits(chunks[0].stop)
    per_token = options._replace(reduction="none", divisor=options.divisor if gain is None else 1.0)
    ignored = ignored_rows(target, options.ignore_index) if schedule == EARLY and for_weight else None
    for rows in chunks:
        logits = layer.logits(rows, workspace)
        batch = Batch(logits, target[rows], weight, divisor_tensor if gain is None else None, per_token)
        if schedule in (LOSS_ONLY, RECOMPUTED):
            passes(options).forward(batch, losses[rows], held[0][rows] if held else None, None)
        else:
            passes(options).fused(batch, losses[rows], gain, 1.0, logits)
        if schedule == EARLY:
            layer.pull_back(logits, rows, sums, ignored)
    if loss is not losses:
        loss.copy_(reduce(losses, options.reduction, 0, options.divisor, divisor_tensor))


@Operator
def linear_cross_entropy_from_slopes(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    slopes: Tensor,
    factors: Tensor,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    options: Options,
) -> Outputs:
    """The tokens' factors go into the input, which is small. The slopes stay as they are, for a second backward."""
    layer, wanted = Layer(input, linear_weight, linear_bias), Wanted(for_input, for_weight, for_bias)
    grads = empty_gradients(layer, wanted, (input.dtype,) * 3)
    yield present(grads)

    # In float16, only factors of at most 1 are safe in a product. The rest comes after it, in float32.
    narrow = input.dtype == torch.float16
    largest = torch.nn.functional.pad(factors.abs(), (0, 0, 0, 1), value=2.0**-100).amax(0, True) if narrow else None
    relative = factors if largest is None else factors / largest
    scaled = scale_rows(input, relative, torch.empty_like(input)) if for_weight else input
    # This copy can lose its ignored tokens in place.
    if for_weight and (ignored := ignored_rows(target, options.ignore_index)) is not None:
        scaled.masked_fill_(ignored, 0)
    ones = relative.to(input.dtype).expand(len(input), 1).contiguous() if for_bias else None
    sums = empty_sums(layer, wanted, narrow, narrow, options, unless=grads)
    Layer(scaled, linear_weight, None).pull_back(slopes, slice(0, None), sums, None, ones)
    settle(sums, grads, factors, largest, options)


@Operator
def linear_cross_entropy_from_sums(
    input_sum: Tensor | None,
    weight_sum: Tensor | None,
    bias_sum: Tensor | None,
    factors: Tensor,
    dtype: torch.dtype,
    options: Options,
) -> Outputs:
    sums = Gradients(input_sum, weight_sum, bias_sum)
    grads = Gradients(*[None if total is None else torch.empty_like(total, dtype=dtype) for total in sums])
    yield present(grads)
    # The ranks add up in place, and a second backward needs this rank's share again.
    if options.group is not None and input_sum is not None:
        sums = sums._replace(input=input_sum.clone())
    settle(sums, grads, factors, factors, options)


@Operator
def linear_cross_entropy_recomputed(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    kept: Tensor,
    upstream: Tensor,
    most_rows: int,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    options: Options,
) -> Outputs:
    layer, wanted = Layer(input, linear_weight, linear_bias), Wanted(for_input, for_weight, for_bias)
    grads = empty_gradients(layer, wanted, (input.dtype,) * 3)
    yield present(grads)

    chunks = planner.chunks(len(input), most_rows)
    sums = empty_sums(layer, wanted, False, True, options, unless=grads)
    workspace, kept = layer.empty_logits(chunks[0].stop), kept.contiguous()
    ignored = ignored_rows(target, options.ignore_index) if for_weight else None
    for rows in chunks:
        logits = layer.logits(rows, workspace)
        batch = Batch(logits, target[rows], weight, None, options)
        passes(options).backward(batch, kept[rows], upstream[rows], 1.0, logits)
        layer.pull_back(logits, rows, sums, ignored)
    settle(sums, grads, None, None, options)


class _State(NamedTuple):
    schedule: str
    most_rows: int
    wanted: Wanted
    dtype: torch.dtype
    options: Options


def _keep(outputs: list[Tensor], *arguments: Any) -> Kept:
    *layer, target, weight, divisor_tensor, gain = arguments[:7]
    schedule, most_rows, *wanted, options = arguments[7:]
    state = _State(schedule, most_rows, Wanted(*wanted), layer[0].dtype, options)
    if schedule == EARLY and options.kernels:
        layer, target = [None] * 3, None
    return (*layer, target, weight, divisor_tensor, gain, *outputs[1:]), state


def _gradients(upstream: Tensor, saved: Sequence[Any], state: _State) -> Gradients:
    layer, (target, weight, divisor_tensor, gain, *held) = saved[:3], saved[3:]
    schedule, most_rows, wanted, dtype, options = state
    if schedule == RECOMPUTED:
        grads = linear_cross_entropy_recomputed(*layer, target, weight, *held, upstream, most_rows, *wanted, options)
    elif schedule == KEPT:
        factors = scaling.remaining(upstream, gain, divisor_tensor, options)
        grads = linear_cross_entropy_from_slopes(*layer, target, *held, factors, *wanted, options)
    else:
        factors = scaling.remaining(upstream, gain, divisor_tensor, options)
        grads = linear_cross_entropy_from_sums(*spread(held, wanted), factors, dtype, options)
    return spread(grads, wanted)


def _differentiable_gradients(upstream: Tensor, saved: Sequence[Any], state: _State) -> Gradients | None:
    """A graph of the gradients has to hold all the logits."""
    if state.options.kernels or state.options.group is not None:
        return None
    # Aliases keep the roles apart if one tensor has two of them.
    layer: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved[:3]]
    input, ignored = layer[0], ignored_rows(saved[3], state.options.ignore_index)
    with torch.autocast(upstream.device.type, enabled=False):
        logits = torch.nn.functional.linear(input if ignored is None else torch.where(ignored, 0, input), *layer[1:])
        loss = reference.cross_entropy(Batch(logits, *saved[3:6], state.options))  # type: ignore[call-arg]
    leaves = [tensor for tensor, want in zip(layer, state.wanted, strict=True) if want and tensor is not None]
    return spread(torch.autograd.grad(loss, leaves, upstream, create_graph=True), state.wanted)


LOSS = Differentiable(linear_cross_entropy, _keep, _gradients, _differentiable_gradients)
