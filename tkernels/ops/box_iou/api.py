import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.launcher.layout import Number
from tkernels.ops.box_iou import loss_fn
from tkernels.templates.elementwise import Elementwise, TargetRule
from tkernels.templates.elementwise.batch import Batch

KINDS = ("iou", "giou", "diou", "ciou")


class BoxIoUOptions(NamedTuple):
    kind: str
    eps: Number


def is_bad_target(target: Tensor) -> Tensor:
    # CPUs lack comparisons of the wider unsigned types.
    low, high = (target if target.is_floating_point() else target.double()).chunk(2, -1)
    return (low > high).any(-1)


def losses(box: Tensor, target: Tensor, options: BoxIoUOptions) -> Tensor:
    """torch's minimum and maximum split a tie's gradient evenly. Areas are taken as what they add to the overlap."""
    kind, eps = options
    box = box * torch.where((box + target.to(box.dtype)).isfinite().all(-1, keepdim=True), 1.0, math.nan).to(box.dtype)
    low, high = box.chunk(2, -1)
    target_low, target_high = target.to(box.dtype, copy=True).chunk(2, -1)
    size, target_size = high - low, target_high - target_low
    overlap = high.minimum(target_high) - low.maximum(target_low)
    overlap = torch.where((overlap > 0).all(-1, keepdim=True), overlap, 0.0)
    hull = high.maximum(target_high) - low.minimum(target_low)

    shared, own, target_area = _area(overlap), _area(size), _area(target_size)
    unshared = (own - shared) + (target_area - shared)
    union = shared + (unshared + eps)
    # Of the two forms, each has the more accurate gradient where it is chosen.
    miss = torch.where(2 * shared > union, (unshared + eps) / union, 1 - shared / union)
    if kind == "iou":
        return miss
    if kind == "giou":
        # Built from what the target adds round the box, this has no gradients that cancel when it adds nothing.
        zero = box.new_zeros(())
        added = (target_high - high).maximum(zero) + (low - target_low).maximum(zero)
        empty = (added[..., 0] * hull[..., 1] + size[..., 0] * added[..., 1]) - (target_area - shared)
        return miss + empty / (_area(hull) + eps)
    shift = ((low - target_low) + (high - target_high)) / 2
    loss = miss + shift.square().sum(-1) / (hull.square().sum(-1) + eps)
    if kind == "diou":
        return loss
    v = 4 / math.pi**2 * (_angle(size) - _angle(target_size)).square()
    return loss + torch.where(v == 0, 0.0, v / (miss + v + eps)).detach() * v


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _angle(size: Tensor) -> Tensor:
    """A point has the angle 0, and no gradient."""
    width, height = size.unbind(-1)
    is_point = (size == 0).all(-1)
    return torch.atan2(torch.where(is_point, 0.0, width + 0.0), torch.where(is_point, 1.0, height))


_RULE = TargetRule("a true box is (x1, y1, x2, y2), with x1 <= x2 and y1 <= y2", is_bad_target, loss_fn.is_bad_target)
BOX_IOU = Elementwise(
    "box_iou_loss", BoxIoUOptions, losses, loss_fn.loss_and_grad, width=4, target_rule=_RULE, register_pressure="high"
)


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

    The hull is the smallest box round both. Where two edges tie, each takes half of the gradient, so a box that equals
    its target has no gradient. A predicted box with x2 < x1 or y2 < y1 goes through the same formulas, and one that is
    not finite has a loss and a gradient of NaN.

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
    return BOX_IOU(_batch(input, target, parse_box_iou_options(kind, eps), weight, reduction, normalizer))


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
    return BOX_IOU.fused(
        _batch(input, target, parse_box_iou_options(kind, eps), weight, reduction, normalizer), grad_output
    )


def parse_box_iou_options(kind: str, eps: float) -> BoxIoUOptions:
    if kind not in KINDS:
        raise ValueError(f"kind must be 'iou', 'giou', 'diou' or 'ciou'; got {kind!r}")
    eps = arguments.finite_number("eps", eps)
    if not arguments.holds(eps >= 0):
        raise ValueError(f"eps must not be negative; got {eps}")
    return BoxIoUOptions(kind, eps)


def _batch(
    input: Tensor,
    target: Tensor,
    options: BoxIoUOptions,
    weight: Tensor | None,
    reduction: str,
    normalizer: float | Tensor | None,
) -> Batch:
    arguments.require_box_format("input", input)
    arguments.require_box_format("target", target)
    batch = BOX_IOU.batch(input, target, options, weight, reduction, normalizer)
    arguments.require_constant("target", target)
    return batch
