from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.launcher.layout import Number
from tkernels.ops.sigmoid import loss_fn
from tkernels.templates.elementwise import Elementwise, TargetRule
from tkernels.templates.elementwise.batch import Batch


class SigmoidOptions(NamedTuple):
    """Without a `gamma` the loss is binary cross entropy. `square` says that it is 2, and `hard` that t is 0 or 1."""

    positive: Number = 1.0
    negative: Number = 1.0
    gamma: Number | None = None
    square: bool = False
    hard: bool = False


def is_bad_target(target: Tensor) -> Tensor:
    # CPUs lack comparisons of the wider unsigned types.
    value = target if target.is_floating_point() else target.float()
    slack: float = loss_fn.SLACK.value
    return ~((value >= -slack) & (value <= 1 + slack))


def losses(logit: Tensor, target: Tensor, options: SigmoidOptions, pos_weight: Tensor | None = None) -> Tensor:
    yes = target.to(logit.dtype, copy=True)
    no = 1 - yes
    yes = yes if pos_weight is None else yes * pos_weight
    # The target's shares of the answer that the logit favours, and of the other. abs would have no gradient at 0.
    says_yes = logit > 0
    right, wrong = torch.where(says_yes, yes, no), torch.where(says_yes, no, yes)
    size = torch.where(says_yes, logit, -logit)
    cross_entropy = (yes + no) * (-size).exp().log1p() + wrong * torch.where(wrong == 0, 0.0, size)
    if options.gamma is None:
        return cross_entropy
    # Both bounds are past where the odds are 0. They keep 0 times infinity out of the focus's gradient.
    odds = (-size.clamp(max=1e4)).exp()
    miss = ((wrong + right * odds) / (1 + odds)).abs().clamp(min=torch.finfo(odds.dtype).tiny)
    return (options.positive * yes + options.negative * no) * miss**options.gamma * cross_entropy


_RULE = TargetRule("it must be from 0 to 1", is_bad_target, loss_fn.is_bad_target)
BINARY = Elementwise(
    "binary_cross_entropy", SigmoidOptions, losses, loss_fn.loss_and_grad, target_rule=_RULE, register_pressure="high"
)
FOCAL = Elementwise(
    "sigmoid_focal_loss",
    SigmoidOptions,
    losses,
    loss_fn.loss_and_grad,
    takes_labels=True,
    target_rule=_RULE,
    register_pressure="high",
)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The loss of yes-or-no answers: -weight * (pos_weight * t * log(p) + (1 - t) * log(1 - p)).

    p is sigmoid(input). A confident answer keeps its small loss and gradient, and an infinite right one costs 0.

    Args:
        input: Logits of any shape.
        target: The probabilities t, of the same shape, in any real type or bool. They get no gradient. NaN, or a
            value more than 2^-6 outside 0 to 1, stops the step, with ValueError if checks are on. One within that
            slack, as a resized mask has, goes through the formula as it is.
        weight: Factors that broadcast to `input`. They get no gradient. An element of weight 0 may hold anything, so
            NaN can mark an unknown answer.
        pos_weight: The same, for the term of t alone. With shape [classes], it weighs each class's positives.
        reduction: "none", "sum" or "mean". The mean divides by the element count, and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 for float64 logits.

    Example:
        >>> tk.binary_cross_entropy_with_logits(torch.tensor([0.0, 2.0]), torch.tensor([True, False]), reduction="none")
        tensor([0.6931, 2.1269])
    """
    return BINARY(_binary_batch(input, target, weight, pos_weight, reduction, normalizer))


@torch.no_grad()
def fused_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`binary_cross_entropy_with_logits` and its gradient times `grad_output`, from one pass over the logits.

    Example:
        >>> tk.fused.binary_cross_entropy_with_logits(torch.zeros(2), torch.tensor([1.0, 0.25]))
        (tensor(0.6931), tensor([-0.2500,  0.1250]))
    """
    return BINARY.fused(_binary_batch(input, target, weight, pos_weight, reduction, normalizer), grad_output)


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """Binary cross entropy that fades for easy answers: it is multiplied by the chance of a miss, to the power `gamma`.

    That chance is t * (1 - p) + (1 - t) * p, for p = sigmoid(input) and a target t.

    Args:
        input: Logits of any shape. With labels, the classes are on the last axis.
        target: Probabilities t of `input`'s shape, as for `binary_cross_entropy_with_logits`. Or integer labels, shaped
            as `input` without its last axis, which stand for a one-hot t. The label -1 is background: t is 0 for every
            class. A bad label stops the step, with IndexError if checks are on.
        alpha: From 0 to 1. The loss is multiplied by alpha * t + (1 - alpha) * (1 - t). None leaves that out.
        gamma: At least 0.
        weight: Factors that broadcast to `input`. They get no gradient. An element of weight 0 may hold anything.
        ignore_index: A label whose rows have no loss, no gradient and no share in the mean, or None.
            Such rows may hold anything, NaN too.
        reduction: "none", which gives `input`'s shape, "sum" or "mean". The mean divides by the count of the logits
            that are not ignored, and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, such as the number of positives.

    Returns:
        The loss in float32, or in float64 for float64 logits.

    Example:
        >>> tk.sigmoid_focal_loss(torch.zeros(2, 3), torch.tensor([1, -1]), reduction="none")
        tensor([[0.1300, 0.0433, 0.1300],
                [0.1300, 0.1300, 0.1300]])
    """
    return FOCAL(_focal_batch(input, target, alpha, gamma, weight, ignore_index, reduction, normalizer))


@torch.no_grad()
def fused_sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`sigmoid_focal_loss` and its gradient times `grad_output`, from one pass over the logits.

    Example:
        >>> tk.fused.sigmoid_focal_loss(torch.zeros(1, 2), torch.tensor([0]), reduction="sum")
        (tensor(0.1733), tensor([[-0.0746,  0.2237]]))
    """
    batch = _focal_batch(input, target, alpha, gamma, weight, ignore_index, reduction, normalizer)
    return FOCAL.fused(batch, grad_output)


def parse_focus(alpha: float | None, gamma: float) -> tuple[float | None, float]:
    alpha = None if alpha is None else arguments.number("alpha", alpha)
    gamma = arguments.finite_number("gamma", gamma)
    if alpha is not None and not arguments.holds(alpha >= 0, alpha <= 1):
        raise ValueError(f"alpha must be from 0 to 1, or None to weigh both answers alike; got {alpha}")
    if not arguments.holds(gamma >= 0):
        raise ValueError(f"gamma must not be negative; got {gamma}")
    return alpha, gamma


def _binary_batch(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Batch:
    batch = BINARY.batch(input, target, SigmoidOptions(), weight, reduction, normalizer, other=pos_weight)
    if pos_weight is not None:
        arguments.require_tensor("pos_weight", pos_weight, arguments.REALS, input)
        arguments.require_broadcast("pos_weight", pos_weight, input.shape, "input's")
        arguments.require_constant("pos_weight", pos_weight)
    arguments.require_constant("target", target)
    return batch


def _focal_batch(
    input: Tensor,
    target: Tensor,
    alpha: float | None,
    gamma: float,
    weight: Tensor | None,
    ignore_index: int | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Batch:
    alpha, gamma = parse_focus(alpha, gamma)
    arguments.require_tensor("input", input, arguments.FLOATS)
    share = arguments.as_number(alpha, input)
    hard = isinstance(target, Tensor) and not target.is_floating_point()
    options = SigmoidOptions(
        *((1.0, 1.0) if share is None else (share, 1 - share)), gamma, bool(arguments.surely(gamma == 2)), hard
    )
    batch = FOCAL.batch(input, target, options, weight, reduction, normalizer, ignore_index=ignore_index)
    arguments.require_constant("target", target)
    return batch
