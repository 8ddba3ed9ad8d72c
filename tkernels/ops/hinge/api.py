import torch
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.frames.elementwise import Elementwise
from tkernels.host import arguments
from tkernels.host.repeated import checked_once
from tkernels.host.values import reject
from tkernels.ops.hinge.reference import Options, losses, signs

HINGE = Elementwise("hinge_loss", Options, losses, "tkernels.ops.hinge.formula", lambda options: not options.squared)


@checked_once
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
    return HINGE(HINGE.batch(input, *_checked(target, margin, squared), weight, reduction, normalizer))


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
    batch = HINGE.batch(input, *_checked(target, margin, squared), weight, reduction, normalizer)
    return HINGE.fused(batch, grad_output)


def _checked(target: Tensor, margin: float, squared: bool) -> tuple[Tensor, Options]:
    arguments.require_tensor("target", target, arguments.REALS)
    if checks_values(target):
        rule = "a hinge label is 1 or True for one class, and 0, -1 or False for the other"
        target = reject(target, signs(target).isnan(), "ValueError", "target", rule)
    return target, Options(arguments.finite_number("margin", margin), arguments.flag("squared", squared))
