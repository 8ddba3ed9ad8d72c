import torch
from torch import Tensor

from tkernels.frames.linear_head.products import Layer
from tkernels.host import arguments, labels


def parse_layer(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, weight: Tensor | None
) -> Layer:
    """Check the tensors, and give the layer's in the type of the products."""
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("linear_weight", linear_weight, arguments.FLOATS, input)
    arguments.require_tensor("target", target, arguments.INTEGERS, input)
    if input.ndim == 0:
        raise ValueError("input must have a hidden axis; got a 0-d tensor")
    if linear_weight.ndim != 2 or linear_weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear_weight must have shape [classes, {input.shape[-1]}], as input's is {list(input.shape)}; "
            f"got {list(linear_weight.shape)}"
        )
    if not arguments.same_shape(target.shape, input.shape[:-1]):
        raise ValueError(
            f"target must have shape {list(input.shape[:-1])}, which is input's without its last axis; "
            f"got {list(target.shape)}"
        )
    classes = linear_weight.shape[0]
    if linear_bias is not None:
        arguments.require_tensor("linear_bias", linear_bias, arguments.FLOATS, input)
        if linear_bias.shape != (classes,):
            raise ValueError(f"linear_bias must have shape [{classes}], one per class; got {list(linear_bias.shape)}")
    labels.require_class_weights(weight, classes, input)

    layer = Layer(_autocast(input), _autocast(linear_weight), None if linear_bias is None else _autocast(linear_bias))
    for name, tensor in (("linear_weight", layer.weight), ("linear_bias", layer.bias)):
        if tensor is not None and tensor.dtype != layer.input.dtype:
            raise TypeError(f"{name} must have input's type, {input.dtype}, or run under autocast; got {tensor.dtype}")
    return layer


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return tensor
    return tensor.to(torch.get_autocast_dtype(kind))
