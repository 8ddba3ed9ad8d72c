"""Where the products add up, and how those sums become the gradients that are wanted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.frames.linear_head.planner import Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, scale_rows
from tkernels.frames.rows import sharding
from tkernels.host.arguments import wide


def present(gradients: Gradients) -> list[Tensor]:
    return [tensor for tensor in gradients if tensor is not None]


def spread(tensors: Sequence[Tensor], wanted: Wanted) -> Gradients:
    remaining = iter(tensors)
    return Gradients(*[next(remaining) if want else None for want in wanted])


def empty_gradients(layer: Layer, wanted: Sequence[bool], dtypes: Sequence[torch.dtype]) -> Gradients:
    parts = zip(layer, wanted, dtypes, strict=True)
    return Gradients(
        *[torch.empty_like(x, dtype=dtype) if want and x is not None else None for x, want, dtype in parts]
    )


def empty_sums(
    layer: Layer, wanted: Wanted, wide_input: bool, wide_head: bool, group: str | None, unless: Gradients | None = None
) -> Gradients:
    """Where the products go: to wide accumulators, `unless` a gradient already has the type that is asked for."""
    own, ready = layer.input.dtype, unless or Gradients(None, None, None)
    head = wide(own) if wide_head else own
    dtypes = wide(own) if wide_input or group is not None else own, head, head
    missing = [want and (grad is None or dtype != own) for want, grad, dtype in zip(wanted, ready, dtypes, strict=True)]
    fresh = empty_gradients(layer, missing, dtypes)
    return Gradients(*[grad if new is None else new for new, grad in zip(fresh, ready, strict=True)])


def settle(
    sums: Gradients, grads: Gradients, token_factors: Tensor | None, head_factor: Tensor | None, group: str | None
) -> None:
    """Scale each sum and round it into its gradient, in one pass."""
    if group is not None and sums.input is not None:
        sums = sums._replace(input=sharding.added_up(sums.input, group))
    bias_factor = None if head_factor is None else head_factor[:, 0]
    for total, grad, factor in zip(sums, grads, (token_factors, head_factor, bias_factor), strict=True):
        if total is None or grad is None:
            continue
        if factor is not None:
            scale_rows(total, factor, grad)
        elif total is not grad:
            grad.copy_(total)
