"""The statistics of whole logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch, Common
from tkernels.frames.rows.expression import is_transformed
from tkernels.frames.rows.in_place import empty_gradient, may_overwrite, overwritten
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved, needs_dispatcher
from tkernels.ops.token_stats import reference
from tkernels.ops.token_stats.found import DIFFERENTIABLE, VALUES, empty_found, for_backward, used, wanted_values
from tkernels.ops.token_stats.options import Options
from tkernels.ops.token_stats.passes import passes


def stats_of(input: Tensor, target: Tensor | None, common: Common, options: Options, inplace: bool) -> list[Tensor]:
    """The values that are wanted, for arguments that have been checked."""
    inplace = may_overwrite(input, inplace)
    if not common.kernels and is_transformed(input, target):
        return wanted_values(reference.values(Batch(input, target, None, 1.0, common, options)), options)
    saves = input.requires_grad and torch.is_grad_enabled()
    return wanted_values(_STATS.outputs(input, target, common, options, saves, inplace), options)


@Operator
def token_stats(
    input: Tensor, target: Tensor | None, common: Common, options: Options, saves: bool, inplace: bool
) -> Outputs:
    batch = Batch(input, target, None, 1.0, common, options)
    found = empty_found(batch, saves)
    yield found.as_outputs(input)
    passes(common).forward(batch, found)


@Operator
def token_stats_backward(
    input: Tensor,
    target: Tensor | None,
    saved: Tensor,
    picked: Tensor,
    row_labels: Tensor,
    of_log_prob: Tensor | None,
    of_entropy: Tensor | None,
    of_logsumexp: Tensor | None,
    common: Common,
    options: Options,
) -> Outputs:
    batch, grad = Batch(input, target, None, 1.0, common, options), empty_gradient(input)
    yield [grad]
    upstreams = of_log_prob, of_entropy, of_logsumexp
    passes(common).backward(batch, for_backward(saved, picked, row_labels), upstreams, grad)


def _save(outputs: list[Tensor], *call: Any) -> Saved:
    input, target, common, options, _, inplace = call
    return (input, target, *outputs[VALUES:]), (common, options, inplace)


def _gradients(upstreams: Sequence[Tensor | None], saved: Sequence[Any], state: Any) -> list[Tensor | None]:
    (input, target, *held), (common, options, inplace) = saved, state
    upstreams = used(upstreams, options)
    if all(upstream is None for upstream in upstreams):
        return [None]
    if not common.kernels and is_transformed(*upstreams):
        return _by_expression(upstreams, Batch(input, target, None, 1.0, common, options))
    call = (*saved, *upstreams, common, options)
    if not inplace or needs_dispatcher(call):
        return [*token_stats_backward(*call)]
    token_stats_backward.prepare(*call)
    batch = Batch(input, target, None, 1.0, common, options)
    passes(common).backward(batch, for_backward(*held), upstreams, input.detach())
    return [overwritten(input)]


def _with_graph(upstreams: Sequence[Tensor | None], saved: Sequence[Any], state: Any) -> list[Tensor | None] | None:
    common, options, _ = state
    if common.kernels:
        return None
    return _by_expression(used(upstreams, options), Batch(saved[0], saved[1], None, 1.0, common, options))


def _by_expression(upstreams: Sequence[Tensor | None], batch: Batch) -> list[Tensor | None]:
    create_graph, given = torch.is_grad_enabled(), [upstream for upstream in upstreams if upstream is not None]
    if not given:
        return [None]
    with torch.enable_grad():
        values = reference.differentiable_values(batch, upstreams)
    return [*torch.autograd.grad(values, batch.logits, given, create_graph=create_graph)]


_STATS = Differentiable(token_stats, _save, _gradients, _with_graph, values=DIFFERENTIABLE)
