"""Where the gradient of the logits goes: into new memory laid out as they are, or over them."""

import torch
from torch import Tensor

from tkernels.host import arguments


def may_overwrite(input: Tensor, inplace: bool, other: Tensor | None = None) -> bool:
    """`other` is a tensor that is read meanwhile."""
    # A compiler plans memory itself.
    if not arguments.flag("inplace", inplace) or torch.compiler.is_compiling():
        return False
    # Autograd checks no version of a tensor that hooks have saved, as under checkpointing, and would not notice.
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    is_read = other is not None and torch._C._is_alias_of(input, other)  # type: ignore[attr-defined]
    return not hooked and not is_read and _span(input) is not None


def overwritten(input: Tensor) -> Tensor:
    if not input.is_inference():
        torch.autograd.graph.increment_version(input)
    return input.detach()


def empty_gradient(input: Tensor) -> Tensor:
    """A slice such as logits[:, :-1] keeps its gaps, so that its rows and their gradients are aligned alike."""
    if not input.is_contiguous() and input.stride(-1) == 1:
        reach = _span(input)
        if reach is not None and reach < 2 * input.numel():
            return input.new_empty_strided(input.shape, input.stride())
    return torch.empty_like(input)


def _span(tensor: Tensor) -> int | None:
    """Elements from a tensor's first to its last, or None if two of them may share memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return None
            reach += stride * (size - 1)
    return reach
