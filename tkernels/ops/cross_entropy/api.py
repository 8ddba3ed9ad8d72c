import math

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.reduction import parse_normalizer
from tkernels.ops.cross_entropy import operators, reference
from tkernels.ops.cross_entropy.options import Batch
from tkernels.ops.cross_entropy.parsing import Settings, parse

_TARGETS = arguments.Types(
    f"an integer type for labels, or {arguments.FLOATS.description} for probabilities",
    arguments.INTEGERS.members | arguments.FLOATS.members,
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Softmax cross entropy: -weight[label] * log(softmax(z))[label] for each row.

    The logits are z = logit_scale * input, and then softcap * tanh(z / softcap).

    Args:
        input: Logits, with the classes on axis `dim`. They are read in place, whatever their layout.
        target: Integer labels, shaped as `input` without that axis, or class probabilities, shaped as `input`.
            A label outside the classes raises IndexError or, with checks off, makes that row's loss and gradient
            NaN. A class of probability 0 may have a logit of -inf.
        weight: One factor per class. They get no gradient.
        ignore_index: A label whose rows have no loss, no gradient and no share in the mean, or None.
            Such rows may hold anything, NaN too.
        reduction: "none", "sum" or "mean". The mean divides by the summed weights of the labels that count,
            or by the number of rows of probabilities, and is 0 if that is 0.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        logit_scale: A factor on the logits, such as one over a temperature.
        softcap: A bound on the size of the logits, or None.
        z_loss: Each row that counts adds z_loss * logsumexp(z)^2, unweighted. The mean divides this term by
            the number of those rows, so scaling `weight` changes nothing.
        dim: The class axis. A 1-d input is a single row.
        normalizer: A number or 0-d tensor that replaces the mean's divisors, for gradient accumulation.
        inplace: Let the backward write the gradient over `input`, which saves that much memory. Autograd raises
            if anything needs `input` after that. A leaf loses its values too. It has no effect under
            torch.compile, torch.func, checkpointing or other saved-tensor hooks, or on an expanded input.

    Returns:
        The loss in float32, or in float64 for a float64 input.

    Example:
        >>> tk.cross_entropy(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor(1.3863)
    """
    settings = Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, normalizer)
    batch = _parse(input, target, weight, dim, settings)
    inplace = may_overwrite(input, inplace)
    if operators.needs_expression(batch):
        return reference.cross_entropy(batch)
    return operators.LOSS(*batch[:4], input.requires_grad and torch.is_grad_enabled(), inplace, batch.options)


@torch.no_grad()
def fused_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and its gradient for `input` times `grad_output`. With `inplace`, that overwrites `input`.

    Example:
        >>> tk.fused.cross_entropy(torch.zeros(1, 2), torch.tensor([1]))
        (tensor(0.6931), tensor([[ 0.5000, -0.5000]]))
    """
    settings = Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, normalizer)
    batch = _parse(input, target, weight, dim, settings)
    inplace = may_overwrite(input, inplace)
    upstream, scale = split_grad_output(grad_output, input, batch.rows if batch.options.reduction == "none" else ())
    if not operators.needs_expression(batch, upstream):
        return operators.fused(batch, upstream, scale, inplace)
    constant = batch._replace(target=batch.target.detach())
    return value_and_gradient(lambda z: reference.cross_entropy(constant._replace(logits=z)), input, upstream, scale)


def may_overwrite(input: Tensor, inplace: bool) -> bool:
    # A compiler plans memory itself.
    if not arguments.flag("inplace", inplace) or torch.compiler.is_compiling():
        return False
    # Autograd checks no version of a tensor that hooks have saved, as under checkpointing, and would not notice.
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return not hooked and operators.span(input) is not None


def _parse(input: Tensor, target: Tensor, weight: Tensor | None, dim: int, settings: Settings) -> Batch:
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("target", target, _TARGETS, input)
    dim = labels.parse_class_axis(input, dim)
    classes = input.shape[dim]
    labels.require_classes(input, dim)
    labels.require_class_weights(weight, classes, input)
    divisor_tensor, options = parse(settings, input, dim, classes)
    if not target.is_floating_point():
        labels.require_label_shape(target, input, dim)
        return Batch(
            input, labels.checked_labels(target, classes, options.ignore_index), weight, divisor_tensor, options
        )

    if not arguments.same_shape(target.shape, input.shape):
        raise ValueError(
            f"target must have input's shape {list(input.shape)} if it holds probabilities, and an integer type if it "
            f"holds labels; got {target.dtype} of shape {list(target.shape)}"
        )
    if options.ignore_index is not None and options.ignore_index >= 0:
        raise ValueError(f"ignore_index needs labels as target; got {options.ignore_index} with probabilities")
    batch = Batch(input, target, weight, divisor_tensor, options)
    if not batch.must_count:
        return batch
    divisor, divisor_tensor = parse_normalizer(math.prod(batch.rows), "mean", input)
    return Batch(input, target, weight, divisor_tensor, options._replace(divisor=divisor))
