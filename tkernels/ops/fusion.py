"""What the `tk.fused` functions share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.ops import arguments


def split_grad_output(grad_output: float | Tensor, input: Tensor, shape: Sequence[int]) -> tuple[Tensor | None, float]:
    """`grad_output` as the tensor and the number whose product it is. `shape` is the value's."""
    if not isinstance(grad_output, Tensor):
        return None, arguments.number("grad_output", grad_output, "a number or a tensor")
    arguments.require_tensor("grad_output", grad_output, arguments.REALS, input if grad_output.ndim else None)
    arguments.require_broadcast("grad_output", grad_output, shape, "the value's")
    return arguments.on_device_of(input, "grad_output", grad_output), 1.0


def value_and_gradient(
    reference: Callable[[Tensor], Tensor], input: Tensor, upstream: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """A fused op on the reference backend."""
    value, pull_back = torch.func.vjp(reference, input.detach())[:2]
    seed = torch.full_like(value, scale) if upstream is None else upstream.to(value.dtype).expand_as(value)
    return value, pull_back(seed)[0]
