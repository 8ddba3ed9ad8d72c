"""Gradients that can be differentiated again, on the reference backend. Their graph has to hold all the logits."""

import torch
from torch import Tensor

from tkernels.frames.linear_head.call import Call
from tkernels.frames.linear_head.layer import Layer
from tkernels.frames.linear_head.scorer import Upstreams
from tkernels.frames.linear_head.tokens import Tokens
from tkernels.host.arguments import wide


def gradients_with_graph(call: Call, upstreams: Upstreams) -> list[Tensor]:
    """Those that are wanted."""
    tokens, other = Tokens(tuple(call.layer.input.shape[:-1]), call.used), call.other
    # Aliases keep the roles apart if one tensor has two of them.
    aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in call.layer]
    second = None if other.input is None else tokens.flat(other.input)
    if other.layer is not None:
        second = _whole_logits(other.layer, tokens, None, True)
    logits = _whole_logits(Layer._make(aliases), tokens, call.counts, call.setup.wide)
    common = call.common._replace(reduction=call.reduction)
    batch = call.batch._replace(logits=logits, divisor=call.divisor, common=common, other=second)
    leaves = [x for x, want in zip(aliases, call.setup.wanted, strict=False) if want and isinstance(x, Tensor)]
    given = [upstream for upstream in upstreams if upstream is not None]
    return [*torch.autograd.grad(call.scorers[0].expression(batch, upstreams), leaves, given, create_graph=True)]


def _whole_logits(layer: Layer, tokens: Tokens, counts: Tensor | None, is_wide: bool) -> Tensor:
    input, dtype = tokens.flat(layer.input), wide(layer.dtype) if is_wide else layer.dtype
    input = input if counts is None else torch.where(counts[:, None], input, 0)
    input, weight, *bias = [x.to(layer.dtype).to(dtype) for x in (input, layer.weight, layer.bias) if x is not None]
    with torch.autocast(input.device.type, enabled=False):
        return torch.nn.functional.linear(input, weight, *bias)
