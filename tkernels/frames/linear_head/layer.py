import torch
from torch import Tensor

from tkernels.frames.linear_head.products import Layer
from tkernels.host import arguments, labels


def parse_layer(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, owner: str = "") -> Layer:
    """Check the tensors, and give them in the type of the products. `owner` starts their names in a message."""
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

    layer = Layer(_autocast(input), _autocast(linear_weight), None if linear_bias is None else _autocast(linear_bias))
    for name, tensor in ((of_weight, layer.weight), (of_bias, layer.bias)):
        if tensor is not None and tensor.dtype != layer.input.dtype:
            raise TypeError(
                f"{name} must have {of_input}'s type, {input.dtype}, or run under autocast; got {tensor.dtype}"
            )
    return layer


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


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return tensor
    return tensor.to(torch.get_autocast_dtype(kind))
