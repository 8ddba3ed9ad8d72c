"""What the `tk.fused` functions share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.host import arguments


def split_grad_output(grad_output: float | Tensor, input: Tensor, shape: Sequence[int]) -> tuple[Tensor | None, float]:
    """`grad_output` as the tensor and the number whose product it is. `shape` is the value's."""
    if not isinstance(grad_output, Tensor):
        scale = arguments.number("grad_output", grad_output, "a number or a tensor")
        number = arguments.as_number(scale, input)
        return (number, 1.0) if isinstance(number, Tensor) else (None, number)
    arguments.require_tensor("grad_output", grad_output, arguments.REALS, input if grad_output.ndim else None)
    arguments.require_broadcast("grad_output", grad_output, shape, "the value's")
    return arguments.on_device_of(input, "grad_output", grad_output), 1.0


def value_and_gradient(
    reference: Callable[[Tensor], Tensor], input: Tensor, grad_output: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """A fused op on the reference backend."""

    def seed(value: Tensor) -> Tensor:
        return torch.full_like(value, scale) if grad_output is None else grad_output.to(value.dtype).expand_as(value)

    if torch.compiler.is_compiling():
        value, vjp = torch.func.vjp(reference, input.detach())[:2]
        return value, vjp(seed(value))[0]
    # torch.func fails under checkpointing's hooks and in a graph's first run, and in torch 2.11 gives zeros in
    # inference mode. Leaving inference mode also switches autograd back on inside a registered op.
    plain_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), plain_saving:
        leaf = (input.clone() if input.is_inference() else input).detach().requires_grad_()
        value = reference(leaf)
        return value.detach(), torch.autograd.grad(value, leaf, seed(value))[0]
