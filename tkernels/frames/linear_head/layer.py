import operator
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head.plan import DEFAULT_BUDGET
from tkernels.host import arguments, labels


class Layer(NamedTuple):
    """`input` is [..., hidden]. `dtype` is that of the products, to which autocast would have cast all three."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class Other(NamedTuple):
    """A loss's second matrix: `input` itself, or the logits of a frozen head if there is a `weight`."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    dtype: torch.dtype = torch.float32

    @property
    def layer(self) -> Layer | None:
        return None if self.input is None or self.weight is None else Layer(self.input, self.weight, *self[2:])


class Gradients(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


NO_OTHER = Other()


def parse_layer(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, owner: str = "") -> Layer:
    """`owner` starts the tensors' names in a message."""
    of_input, of_weight, of_bias = f"{owner}input", f"{owner}linear_weight", f"{owner}linear_bias"
    arguments.require_tensor(of_input, input, arguments.FLOATS)
    arguments.require_tensor(of_weight, linear_weight, arguments.FLOATS, input, of_input)
    if input.ndim == 0:
        raise ValueError(f"{of_input} must have a hidden axis; got a 0-d tensor")
    if linear_weight.ndim != 2 or linear_weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"{of_weight} must have shape [classes, {input.shape[-1]}], as {of_input}'s is {list(input.shape)}; "
            f"got {list(linear_weight.shape)}"
        )
    classes = linear_weight.shape[0]
    if linear_bias is not None:
        arguments.require_tensor(of_bias, linear_bias, arguments.FLOATS, input, of_input)
        if linear_bias.shape != (classes,):
            raise ValueError(f"{of_bias} must have shape [{classes}], one per class; got {list(linear_bias.shape)}")

    for name, tensor in ((of_weight, linear_weight), (of_bias, linear_bias)):
        if tensor is not None and _product_type(tensor) != _product_type(input):
            raise TypeError(
                f"{name} must have {of_input}'s type, {input.dtype}, or run under autocast; got {tensor.dtype}"
            )
    return Layer(input, linear_weight, linear_bias, _product_type(input))


def require_classes(layer: Layer) -> None:
    if layer.weight.shape[0] == 0:
        raise ValueError(f"linear_weight must have at least one class; got shape {list(layer.weight.shape)}")


def require_labels(layer: Layer, target: Tensor | None, weight: Tensor | None = None) -> None:
    """One for each token, and the class weights."""
    arguments.require_tensor("target", target, arguments.INTEGERS, layer.input)
    assert target is not None
    if not arguments.same_shape(target.shape, layer.input.shape[:-1]):
        raise ValueError(
            f"target must have shape {list(layer.input.shape[:-1])}, which is input's without its last axis; "
            f"got {list(target.shape)}"
        )
    labels.require_class_weights(weight, layer.weight.shape[0], layer.input)


def parse_budget(memory_budget: float | None) -> int:
    if memory_budget is None:
        return DEFAULT_BUDGET
    budget = arguments.finite_number("memory_budget", memory_budget, "a number of bytes, or None")
    if budget <= 0:
        raise ValueError(f"memory_budget must be a positive number of bytes, or None; got {memory_budget}")
    return operator.index(min(int(budget), 2**62))


def _product_type(tensor: Tensor) -> torch.dtype:
    # Meta tensors stand for a GPU's when memory is counted, and have no autocast of their own.
    kind = "cuda" if tensor.is_meta else tensor.device.type
    if tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return tensor.dtype
    return torch.get_autocast_dtype(kind)
