"""Give autograd the gradients' own formulas. Differentiating the value step by step would lose their accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host import blockwise
from tkernels.ops.gamma.reference.terms import terms


def value(inputs: list[Tensor], formula: str) -> Tensor:
    with_grad_a = inputs[0].requires_grad and torch.is_grad_enabled()
    # torch.compile refuses a Function that is given one tensor twice.
    views = [tensor.view_as(tensor) for tensor in inputs]
    result: Tensor = _WithGrads.apply(formula, with_grad_a, *[*views, None, None, None][:5])[0]
    return result


def chained(grad: Tensor, grad_output: Tensor | float) -> Tensor:
    """grad * grad_output, where 0 stays 0. A finite `grad_output` is left alone, for the second derivative."""
    is_wild = ~grad_output.isfinite() if isinstance(grad_output, Tensor) else not abs(grad_output) < math.inf
    return torch.where((grad == 0) & is_wild, 0.0, grad * grad_output)


def value_and_grads(inputs: list[Tensor], formula: str, with_grad_a: bool = True) -> list[Tensor]:
    # Traced, the unrolled sums are thousands of nodes, which take a minute to compile.
    results: list[Tensor] = (_as_one_node if torch.compiler.is_compiling() else terms)(inputs, formula, with_grad_a)
    return results


@torch.library.custom_op("tkernels::gamma_reference", mutates_args=())
def _as_one_node(inputs: list[Tensor], formula: str, with_grad_a: bool) -> list[Tensor]:
    results = [blockwise.Result(inputs[0].shape, inputs[0].dtype)] * 3
    found = blockwise.evaluate(lambda *parts: terms(list(parts), formula, with_grad_a), inputs, results)
    return [result.contiguous() for result in found]


_as_one_node.register_fake(
    lambda inputs, formula, with_grad_a: [inputs[0].new_empty(inputs[0].shape) for _ in range(3)]
)


class _WithGrads(torch.autograd.Function):
    generate_vmap_rule = True

    # torch.compile counts these parameters to tell whether the first is ctx, so they cannot be *inputs.
    @staticmethod
    def forward(
        formula: str,
        with_grad_a: bool,
        first: Tensor,
        second: Tensor,
        third: Tensor | None,
        fourth: Tensor | None,
        fifth: Tensor | None,
    ) -> tuple[Tensor, ...]:
        inputs = [tensor for tensor in (first, second, third, fourth, fifth) if tensor is not None]
        return tuple(value_and_grads(inputs, formula, with_grad_a))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.formula, ctx.with_grad_a = inputs[:2]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:], *[tensor for tensor in inputs[2:] if tensor is not None])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        first, second, *inputs = ctx.saved_tensors
        # The saved gradients have no graph, and a second derivative needs one.
        if torch.is_grad_enabled() or (ctx.needs_input_grad[2] and not ctx.with_grad_a):
            _, first, second = value_and_grads(inputs, ctx.formula)
        return None, None, chained(first, grad_output), chained(second, grad_output), None, None, None
