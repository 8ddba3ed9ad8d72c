"""Give the reference its slopes as gradients. Differentiating its value step by step would lose their accuracy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.gamma.reference.terms import terms


def spread(
    tensors: Sequence[Tensor | None], numbers: Sequence[float], like: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """The arguments in one type and shape. A number stands in for each tensor that is None."""
    filled = [
        like.new_full((), number, dtype=dtype) if tensor is None else tensor.to(dtype)
        for tensor, number in zip(tensors, numbers, strict=True)
    ]
    return list(torch.broadcast_tensors(*filled))


def value(inputs: list[Tensor], formula: str) -> Tensor:
    slope = inputs[0].requires_grad and torch.is_grad_enabled()
    # torch.compile refuses a Function that is given one tensor twice.
    views = [tensor.view_as(tensor) for tensor in inputs]
    result: Tensor = _WithSlopes.apply(formula, slope, *[*views, None, None][:4])[0]
    return result


def value_and_slopes(inputs: list[Tensor], formula: str, slope: bool = True) -> list[Tensor]:
    # Traced, the unrolled sums are thousands of nodes, which take a minute to compile.
    results: list[Tensor] = (_as_one_node if torch.compiler.is_compiling() else terms)(inputs, formula, slope)
    return results


@torch.library.custom_op("tkernels::gamma_reference", mutates_args=())
def _as_one_node(inputs: list[Tensor], formula: str, slope: bool) -> list[Tensor]:
    return [result.contiguous() for result in terms(inputs, formula, slope)]


_as_one_node.register_fake(lambda inputs, formula, slope: [inputs[0].new_empty(inputs[0].shape) for _ in range(3)])


class _WithSlopes(torch.autograd.Function):
    generate_vmap_rule = True

    # torch.compile counts these parameters to tell whether the first is ctx, so they cannot be *inputs.
    @staticmethod
    def forward(
        formula: str, slope: bool, first: Tensor, second: Tensor, time: Tensor | None, event: Tensor | None
    ) -> tuple[Tensor, ...]:
        inputs = [tensor for tensor in (first, second, time, event) if tensor is not None]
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
        return None, None, upstream * first, upstream * second, None, None
