"""Give the reference its slopes as gradients. Differentiating its value step by step would lose their accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host import blockwise
from tkernels.ops.gamma.reference.terms import terms


def value(inputs: list[Tensor], formula: str) -> Tensor:
    slope = inputs[0].requires_grad and torch.is_grad_enabled()
    # torch.compile refuses a Function that is given one tensor twice.
    views = [tensor.view_as(tensor) for tensor in inputs]
    result: Tensor = _WithSlopes.apply(formula, slope, *[*views, None, None, None][:5])[0]
    return result


def chained(slope: Tensor, upstream: Tensor | float) -> Tensor:
    """slope * upstream, where 0 stays 0. A finite `upstream` is left alone, for the second derivative."""
    is_wild = ~upstream.isfinite() if isinstance(upstream, Tensor) else not abs(upstream) < math.inf
    return torch.where((slope == 0) & is_wild, 0.0, slope * upstream)


def value_and_slopes(inputs: list[Tensor], formula: str, slope: bool = True) -> list[Tensor]:
    # Traced, the unrolled sums are thousands of nodes, which take a minute to compile.
    results: list[Tensor] = (_as_one_node if torch.compiler.is_compiling() else terms)(inputs, formula, slope)
    return results


@torch.library.custom_op("tkernels::gamma_reference", mutates_args=())
def _as_one_node(inputs: list[Tensor], formula: str, slope: bool) -> list[Tensor]:
    results = [blockwise.Result(inputs[0].shape, inputs[0].dtype)] * 3
    found = blockwise.evaluate(lambda *parts: terms(list(parts), formula, slope), inputs, results)
    return [result.contiguous() for result in found]


_as_one_node.register_fake(lambda inputs, formula, slope: [inputs[0].new_empty(inputs[0].shape) for _ in range(3)])


class _WithSlopes(torch.autograd.Function):
    generate_vmap_rule = True

    # torch.compile counts these parameters to tell whether the first is ctx, so they cannot be *inputs.
    @staticmethod
    def forward(
        formula: str,
        slope: bool,
        first: Tensor,
        second: Tensor,
        third: Tensor | None,
        fourth: Tensor | None,
        fifth: Tensor | None,
    ) -> tuple[Tensor, ...]:
        inputs = [tensor for tensor in (first, second, third, fourth, fifth) if tensor is not None]
        return tuple(value_and_slopes(inputs, formula, slope))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.formula, ctx.slope = inputs[:2]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:], *[tensor for tensor in inputs[2:] if tensor is not None])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        first, second, *inputs = ctx.saved_tensors
        # The saved slopes have no graph, and a second derivative needs one.
        if torch.is_grad_enabled() or (ctx.needs_input_grad[2] and not ctx.slope):
            _, first, second = value_and_slopes(inputs, ctx.formula)
        return None, None, chained(first, upstream), chained(second, upstream), None, None, None
