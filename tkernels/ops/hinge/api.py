import torch
from torch import Tensor

from tkernels._settings import HAS_TRITON, checks_values, uses_kernels
from tkernels.host import arguments
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.reduction import parse_normalizer, parse_reduction
from tkernels.host.values import reject
from tkernels.ops.hinge import reference
from tkernels.ops.hinge.options import Options

if HAS_TRITON:
    from tkernels.ops.hinge import operators


def hinge_loss(
    input: Tensor,
    target: Tensor,
    *,
    margin: float = 1.0,
    squared: bool = False,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The loss of a support vector machine: weight * max(0, margin - s * input), for a label s of +1 or -1.

    The slope at the kink is 0. A NaN score gives a NaN loss.

    Args:
        input: Scores of any shape.
        target: Labels of the same shape. 1 and True are s = +1; 0, -1 and False are s = -1. Any other
            value raises ValueError or, with checks off, makes that element's loss and gradient NaN.
        margin: The score beyond which a right answer costs nothing.
        squared: Whether to square the maximum.
        weight: Factors that broadcast to `input`. They get no gradient.
        reduction: "none", "sum" or "mean". The mean divides by the element count, and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 for float64 scores.

    Example:
        >>> tk.hinge_loss(torch.tensor([2.0, 0.5, 0.5]), torch.tensor([1, 1, 0]), reduction="none")
        tensor([0.0000, 0.5000, 1.5000])
    """
    target, divisor_tensor, options = _parse(input, target, margin, squared, weight, reduction, normalizer)
    if not uses_kernels(input):
        return reference.hinge_loss(input, target, weight, divisor_tensor, options)
    # A squared hinge's slope is no smaller than the score and label that give it, so it is computed again.
    save_slopes = input.requires_grad and torch.is_grad_enabled() and not options.squared
    return operators.LOSS(input, target, weight, divisor_tensor, save_slopes, options)


@torch.no_grad()
def fused_hinge_loss(
    input: Tensor,
    target: Tensor,
    *,
    margin: float = 1.0,
    squared: bool = False,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`hinge_loss` and its gradient times `grad_output`, from one pass over the scores.

    Example:
        >>> tk.fused.hinge_loss(torch.tensor([-2.0, 0.5]), torch.tensor([0, 0]))
        (tensor(0.7500), tensor([0.0000, 0.5000]))
    """
    target, divisor_tensor, options = _parse(input, target, margin, squared, weight, reduction, normalizer)
    shape = input.shape if options.reduction == "none" else ()
    upstream, scale = split_grad_output(grad_output, input, shape)
    if not uses_kernels(input):
        return value_and_gradient(
            lambda scores: reference.hinge_loss(scores, target, weight, divisor_tensor, options),
            input,
            upstream,
            scale,
        )
    loss, grad = operators.hinge_loss_fused(input, target, weight, divisor_tensor, upstream, scale, options)
    return loss, grad


def _parse(
    input: Tensor,
    target: Tensor,
    margin: float,
    squared: bool,
    weight: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> tuple[Tensor, Tensor | None, Options]:
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("target", target, arguments.REALS, input)
    if not arguments.same_shape(target.shape, input.shape):
        raise ValueError(
            f"target must have input's shape {list(input.shape)}; got {list(target.shape)}. Labels are not "
            "broadcast, which would pair scores with other examples' labels: reshape one of the two"
        )
    if weight is not None:
        arguments.require_tensor("weight", weight, arguments.REALS, input)
        arguments.require_broadcast("weight", weight, input.shape, "input's")
        arguments.require_constant("weight", weight)
    margin, squared = arguments.finite_number("margin", margin), arguments.flag("squared", squared)
    reduction = parse_reduction(reduction)
    divisor, divisor_tensor = parse_normalizer(normalizer, reduction, input)
    # The kernels give labels no gradient, so the reference must not.
    if target.requires_grad:
        target = target.detach()
    if checks_values(target):
        rule = "a hinge label is 1 or True for one class, and 0, -1 or False for the other"
        target = reject(target, reference.signs(target).isnan(), "ValueError", "target", rule)
    changing = arguments.if_symbolic(margin, input)
    options = Options(margin if changing is None else 0.0, changing, squared, reduction, divisor)
    return arguments.signed(target), divisor_tensor, options
