import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import Number
from tkernels.ops.hinge import loss_fn
from tkernels.templates.elementwise import Elementwise, TargetRule


class HingeOptions(NamedTuple):
    margin: Number
    squared: bool


def is_bad_target(target: Tensor) -> Tensor:
    # In an unsigned type, -1 would compare equal to the largest value.
    label = target.to(acc_dtype(target.dtype))
    return (label.abs() != 1) & (label != 0)


def losses(score: Tensor, target: Tensor, options: HingeOptions) -> Tensor:
    gap = options.margin - torch.where(target.to(score.dtype) == 1, score, -score)
    # As a factor, the mask has no gradient at the kink, and lets a NaN through both ways. Adding 0 turns -0 into 0.
    hinges = torch.where(gap == -math.inf, 0, gap) * (gap > 0) + 0.0
    return hinges.square() if options.squared else hinges


HINGE = Elementwise(
    "hinge_loss",
    HingeOptions,
    losses,
    loss_fn.loss_and_grad,
    byte_grad=lambda options: not options.squared,
    target_rule=TargetRule(
        "a hinge label is 1 or True for one class, and 0, -1 or False for the other",
        is_bad_target,
        loss_fn.is_bad_target,
    ),
)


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

    The gradient at the kink is 0. A NaN score gives a NaN loss.

    Args:
        input: Scores of any shape.
        target: Labels of the same shape. 1 and True are s = +1; 0, -1 and False are s = -1. Any other
            value stops the step, with ValueError if checks are on.
        margin: The score beyond which a right answer costs nothing.
        squared: Whether to square the maximum.
        weight: Factors that broadcast to `input`. They get no gradient. An element of weight 0 may hold anything.
        reduction: "none", "sum" or "mean". The mean divides by the element count, and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 for float64 scores.

    Example:
        >>> tk.hinge_loss(torch.tensor([2.0, 0.5, 0.5]), torch.tensor([1, 1, 0]), reduction="none")
        tensor([0.0000, 0.5000, 1.5000])
    """
    return HINGE(HINGE.batch(input, target, _options(margin, squared), weight, reduction, normalizer))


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
    batch = HINGE.batch(input, target, _options(margin, squared), weight, reduction, normalizer)
    return HINGE.fused(batch, grad_output)


def _options(margin: float, squared: bool) -> HingeOptions:
    return HingeOptions(arguments.finite_number("margin", margin), arguments.flag("squared", squared))
