import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.labels import weights_of
from tkernels.launcher.layout import Number
from tkernels.ops.multi_margin import max_loss_fn, sum_loss_fn
from tkernels.templates.rows import RowLoss, RowOptions, RowSpec
from tkernels.templates.rows.batch import Batch


class MultiMarginOptions(NamedTuple):
    margin: Number
    classes: Number
    squared: bool


def summed(scores: Tensor, target: Tensor, weight: Tensor, options: MultiMarginOptions) -> tuple[Tensor, None]:
    own, rivals = _split(scores, target)
    return weights_of(target, weight) * _hinges(own, rivals, options).sum(-1) / options.classes, None


def greatest(scores: Tensor, target: Tensor, weight: Tensor, options: MultiMarginOptions) -> tuple[Tensor, None]:
    own, rivals = _split(scores, target)
    # argmax takes the lowest class of a tie.
    best = rivals.gather(-1, rivals.argmax(-1, keepdim=True))
    return weights_of(target, weight) * _hinges(own, best, options)[..., 0], None


def _split(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The label's score, and all the scores with -inf in its place."""
    # One NaN spoils the gradients of its whole row.
    scores = scores * torch.where(scores.isnan().any(-1, keepdim=True), math.nan, 1.0)
    is_label = torch.arange(scores.shape[-1], device=scores.device) == target[..., None]
    return scores.gather(-1, target[..., None]), torch.where(is_label, -math.inf, scores)


def _hinges(own: Tensor, rivals: Tensor, options: MultiMarginOptions) -> Tensor:
    gaps = options.margin - own + rivals
    # This has no gradient at the kink, and lets a NaN through.
    hinges = torch.where((gaps <= 0) | (rivals == -math.inf), 0.0, gaps)
    return hinges.square() if options.squared else hinges


# The best rival's class is kept as a float32.
MAX_CLASSES = 2**24

SUM = RowLoss(
    RowSpec(
        "multi_margin_sum",
        MultiMarginOptions,
        sum_loss_fn.LOSS_FN,
        saved=3,
        mean_counts_rows=True,
        register_pressure=lambda options, dtype: "low",
    ),
    summed,
)
MAX = RowLoss(
    RowSpec(
        "multi_margin_max",
        MultiMarginOptions,
        max_loss_fn.LOSS_FN,
        saved=2,
        mean_counts_rows=True,
        gradient_reads_logits=False,
    ),
    greatest,
)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    rule: str = "sum",
    margin: float = 1.0,
    squared: bool = False,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """The hinge loss for several classes. Each class j but the label y has the gap max(0, margin - x[y] + x[j]).

    The gradient at the kink is 0. A rival of -inf costs nothing, and so does a row with one class.

    Args:
        input: Scores x, with the classes on the last axis.
        target: Integer labels, shaped as `input` without that axis. A label outside the classes stops the step,
            with IndexError if checks are on.
        weight: One factor per class, of which a row takes its label's. They get no gradient.
        rule: "sum" adds up the gaps and divides by the class count, as torch does. "max" takes the greatest, which is
            Crammer and Singer's loss. Its ties go to the lowest class, and it takes up to 2^24 classes.
        margin: The lead beyond which a rival costs nothing.
        squared: Whether to square each gap. This is torch's p=2.
        ignore_index: A label whose rows have no loss, no gradient and no share in the mean, or None.
            Such rows may hold anything, NaN too.
        reduction: "none", "sum" or "mean". The mean divides by the number of rows that count, whatever their weights,
            and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 for float64 scores.

    Example:
        >>> tk.multi_margin_loss(torch.tensor([[0.5, 1.0, 0.75]]), torch.tensor([1]), rule="max")
        tensor(0.7500)
    """
    loss, batch = _parse(input, target, weight, rule, margin, squared, RowOptions(ignore_index, reduction, normalizer))
    return loss(batch)


@torch.no_grad()
def fused_multi_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    rule: str = "sum",
    margin: float = 1.0,
    squared: bool = False,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`multi_margin_loss` and its gradient times `grad_output`.

    Example:
        >>> tk.fused.multi_margin_loss(torch.tensor([[0.5, 1.0, 0.75]]), torch.tensor([1]), rule="max")
        (tensor(0.7500), tensor([[ 0., -1.,  1.]]))
    """
    loss, batch = _parse(input, target, weight, rule, margin, squared, RowOptions(ignore_index, reduction, normalizer))
    return loss.fused(batch, grad_output)


def parse_multi_margin_options(rule: str, margin: float, squared: bool) -> tuple[str, float, bool]:
    if rule not in ("sum", "max"):
        raise ValueError(f"rule must be 'sum' or 'max'; got {rule!r}")
    return rule, arguments.finite_number("margin", margin), arguments.flag("squared", squared)


def _parse(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rule: str,
    margin: float,
    squared: bool,
    row_options: RowOptions,
) -> tuple[RowLoss, Batch]:
    rule, margin, squared = parse_multi_margin_options(rule, margin, squared)
    loss = SUM if rule == "sum" else MAX
    batch = loss.batch(
        input, target, weight, -1, row_options, lambda x: MultiMarginOptions(margin, arguments.number("", x), squared)
    )
    if rule == "max" and batch.classes > MAX_CLASSES:
        raise ValueError(f"input must have at most 2^24 classes with rule='max'; got {batch.classes}")
    return loss, batch
