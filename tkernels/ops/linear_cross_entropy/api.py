import operator

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.ops.cross_entropy.operators import count_labels
from tkernels.ops.cross_entropy.options import Options, balanced, has_two_means
from tkernels.ops.cross_entropy.parsing import Settings, parse
from tkernels.ops.linear_cross_entropy import operators, planner, scaling
from tkernels.ops.linear_cross_entropy.products import Layer


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """cross_entropy(input @ linear_weight.T + linear_bias, target), holding only some of the logits at a time.

    The other options are those of `cross_entropy`. Under autocast, the products run in its type.

    Args:
        input: Hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The head's weight, [classes, hidden]. It may be tied to an embedding, or frozen.
        target: Integer labels, [...].
        linear_bias: The head's bias, [classes].
        memory_budget: The most bytes of logits to hold at once. By default, those of 2 * hidden tokens, but of at
            least 2048 and at most 8192, which keeps the products efficient.
        skip_ignored: Leave ignored tokens out of the products, at the price of waiting for the device once.
            It has no effect under torch.compile.

    Returns:
        The loss in float32, or in float64 for a float64 input.

    Example:
        >>> hidden, head = torch.zeros(2, 5, 16), torch.ones(4, 16)
        >>> tk.linear_cross_entropy(hidden, head, torch.zeros(2, 5, dtype=torch.long))
        tensor(1.3863)
    """
    layer = parse_layer(input, linear_weight, linear_bias, target, weight)
    classes, hidden = linear_weight.shape
    if classes == 0:
        raise ValueError(f"linear_weight must have at least one class; got shape {list(linear_weight.shape)}")
    settings = Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, normalizer)
    divisor_tensor, options = parse(settings, input, 1, classes)
    most_rows = planner.rows_within(memory_budget, hidden, classes, layer.input.dtype.itemsize)
    target = labels.checked_labels(target, classes, options.ignore_index)
    if options.divisor is None and divisor_tensor is None:
        (divisor_tensor,) = count_labels(target, weight, classes, arguments.wide(layer.input.dtype), options)
        if weight is not None and has_two_means(weight, options):
            weight, divisor_tensor = balanced(weight, divisor_tensor)
    return run(layer, target, weight, weight, divisor_tensor, most_rows, skip_ignored, options)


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


def run(
    layer: Layer,
    target: Tensor,
    weight: Tensor | None,
    heaviest: Tensor | None,
    divisor_tensor: Tensor | None,
    most_rows: int,
    skip_ignored: bool,
    options: Options,
) -> Tensor:
    """Once the divisor is known. No class weighs more than the largest of `heaviest`."""
    input, flat = layer.input.reshape(target.numel(), layer.weight.shape[1]), target.reshape(-1)
    used = None
    skips = arguments.flag("skip_ignored", skip_ignored) and not torch.compiler.is_compiling() and not flat.is_meta
    if skips and options.ignore_index is not None:
        used = (flat.long() != options.ignore_index).nonzero()[:, 0]
        input, flat = input.index_select(0, used), flat.long()[used]

    wanted = planner.Wanted(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in layer])
    schedule = planner.choose(flat.shape[0], most_rows, options.reduction, wanted)
    lifted = input.dtype == torch.float16 and schedule in (planner.KEPT, planner.EARLY)
    gain = scaling.float16_gain(input, heaviest, options) if lifted else None
    tensors = (input, layer.weight, layer.bias, flat, weight, divisor_tensor, gain)
    loss = operators.LOSS(*tensors, schedule, operator.index(most_rows), *wanted, options)
    if options.reduction != "none":
        return loss
    if options.ignore_index is not None and loss.requires_grad:
        # This drops an ignored token's upstream gradient, which may be the NaN of a division by no tokens.
        loss = torch.where(flat.long() == options.ignore_index, 0.0, loss)
    return (loss if used is None else loss.new_zeros(target.numel()).index_copy(0, used, loss)).view(target.shape)


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return tensor
    return tensor.to(torch.get_autocast_dtype(kind))
