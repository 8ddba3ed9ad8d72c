import torch
from torch import Tensor

from tkernels.frames.elementwise import Elementwise, TargetRule
from tkernels.frames.elementwise.batch import Batch
from tkernels.host import arguments
from tkernels.host.repeated import checked_once
from tkernels.ops.box_iou.reference import KINDS, Options, is_bad_target, losses

_RULE = TargetRule("a true box is (x1, y1, x2, y2), with x1 <= x2 and y1 <= y2", is_bad_target)
BOX_IOU = Elementwise(
    "box_iou_loss", Options, losses, "tkernels.ops.box_iou.formula", width=4, target_rule=_RULE, is_heavy=True
)


@checked_once
def box_iou_loss(
    input: Tensor,
    target: Tensor,
    *,
    kind: str = "giou",
    weight: Tensor | None = None,
    eps: float = 1e-7,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """How badly each box overlaps its target: 1 - IoU, the intersection over the union, plus a term for the `kind`.

    The hull is the smallest box round both. Where two edges tie, each takes half of the slope, so a box that equals its
    target has no gradient. A predicted box with x2 < x1 or y2 < y1 goes through the same formulas, and one that is not
    finite has a loss and a gradient of NaN.

    Args:
        input: Boxes [..., 4], as (x1, y1, x2, y2).
        target: Boxes of the same shape, paired one to one. They get no gradient. One that is inverted, as
            (cx, cy, w, h) mostly is, stops the step, with ValueError if checks are on.
        kind: "iou" adds nothing. "giou" adds the share of the hull that neither box covers. "diou" adds the squared
            distance of the centres over the hull's squared diagonal. "ciou" adds that and a * v, where v is
            4 / pi^2 times the squared difference of the angles atan2(width, height), and a = v / (1 - IoU + v) is held
            constant.
        weight: Factors that broadcast to [...]. They get no gradient. A pair of weight 0 costs 0 whatever it holds, so
            padding need not be cut out.
        eps: Is added to each divisor. At least 0.
        reduction: "none", "sum" or "mean". The mean divides by the number of pairs, and is 0 if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, such as the number of real pairs.

    Returns:
        The loss in float32, or in float64 for float64 boxes. That is also the type of the arithmetic.

    Example:
        >>> tk.box_iou_loss(torch.tensor([[0.0, 0.0, 2.0, 2.0]]), torch.tensor([[1.0, 1.0, 3.0, 3.0]]))
        tensor(1.0794)
    """
    return BOX_IOU(_batch(input, target, parse_options(kind, eps), weight, reduction, normalizer))


@torch.no_grad()
def fused_box_iou_loss(
    input: Tensor,
    target: Tensor,
    *,
    kind: str = "giou",
    weight: Tensor | None = None,
    eps: float = 1e-7,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`box_iou_loss` and its gradient times `grad_output`, from one pass over the boxes.

    Example:
        >>> tk.fused.box_iou_loss(torch.tensor([0.0, 0.0, 2.0, 2.0]), torch.tensor([1.0, 1.0, 3.0, 3.0]), kind="iou")
        (tensor(0.8571), tensor([-0.0408, -0.0408, -0.1224, -0.1224]))
    """
    return BOX_IOU.fused(_batch(input, target, parse_options(kind, eps), weight, reduction, normalizer), grad_output)


def parse_options(kind: str, eps: float) -> Options:
    if kind not in KINDS:
        raise ValueError(f"kind must be 'iou', 'giou', 'diou' or 'ciou'; got {kind!r}")
    eps = arguments.finite_number("eps", eps)
    if not arguments.holds(eps >= 0):
        raise ValueError(f"eps must not be negative; got {eps}")
    return Options(kind, eps)


def _batch(
    input: Tensor,
    target: Tensor,
    options: Options,
    weight: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Batch:
    arguments.require_corners("input", input)
    arguments.require_corners("target", target)
    batch = BOX_IOU.batch(input, target, options, weight, reduction, normalizer)
    arguments.require_constant("target", target)
    return batch
