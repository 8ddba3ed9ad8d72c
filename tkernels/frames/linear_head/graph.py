"""Gradients that can be differentiated again, on the reference backend. Their graph has to hold all the logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.frames.linear_head.planner import Wanted
from tkernels.frames.linear_head.products import Gradients, Layer
from tkernels.frames.linear_head.sums import spread
from tkernels.host.arguments import wide


def whole_logits(layer: Layer, ignored: Tensor | None, is_wide: bool) -> Tensor:
    input = layer.input if ignored is None else torch.where(ignored, 0, layer.input)
    dtype = wide(input.dtype) if is_wide else input.dtype
    with torch.autocast(input.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return torch.nn.functional.linear(input.to(dtype), layer.weight.to(dtype), bias)


def gradients_with_graph(
    values: Callable[[Tensor], Sequence[Tensor]],
    layer: Layer,
    ignored: Tensor | None,
    is_wide: bool,
    upstreams: Sequence[Tensor],
    wanted: Wanted,
) -> Gradients:
    # Aliases keep the roles apart if one tensor has two of them.
    layer = Layer._make(None if tensor is None else tensor.view_as(tensor) for tensor in layer)
    leaves = [tensor for tensor, want in zip(layer, wanted, strict=True) if want and tensor is not None]
    found = values(whole_logits(layer, ignored, is_wide))
    return spread(torch.autograd.grad(found, leaves, upstreams, create_graph=True), wanted)
