from collections.abc import Sequence

from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host.reduction import parse_normalizer
from tkernels.ops.detr import operators, parsing, reference
from tkernels.records import DETRTerms, GroundTruth


def linear_assignment(cost: Tensor, offsets: Tensor | Sequence[int] | None = None) -> Tensor:
    """Pair rows with columns one to one at the least total cost, for a whole batch in one launch.

    The answer is the cheapest of the largest matchings, so its total is that of SciPy's `linear_sum_assignment`.
    Among equal totals it may be another, but is the same on every run. There may be more rows than columns.

    A cost of +inf forbids a pair, and a row with no other choice stays unmatched. Do not use a huge finite number for
    that, which would swamp the other costs. A cost of NaN or -inf raises ValueError if checks are on. With checks off,
    all the matches of its problem are 2^31 - 1. Offsets that decrease stop the step.

    Args:
        cost: [..., R, Q], with a row for each box and a column for each of up to 4096 queries. The leading axes hold
            separate problems. Arithmetic is in float32, or in float64 for float64.
        offsets: N + 1 integers, if the rows of N images are stacked. Image n owns rows offsets[n] up to
            offsets[n + 1]. Other rows are padding, and may hold anything.

    Returns:
        int32 [..., Q], or [..., N, Q] with `offsets`: each column's row, counted from its image's first, or -1.

    Example:
        >>> cost = torch.tensor([[1.0, 2.0, 9.0], [1.0, 5.0, 9.0], [7.0, 7.0, 3.0]])
        >>> tk.linear_assignment(cost[:2])
        tensor([ 1,  0, -1], dtype=torch.int32)
        >>> tk.linear_assignment(cost, [0, 2, 3])
        tensor([[ 1,  0, -1],
                [-1, -1,  0]], dtype=torch.int32)
    """
    cost, starts = parsing.assignment_inputs(cost, offsets)
    if uses_kernels(cost):
        return operators.linear_assignment(cost, starts)[0]
    matches: Tensor = reference.linear_assignment(cost, starts)
    return matches


def match_queries(
    class_logits: Tensor,
    pred_boxes: Tensor,
    truth: GroundTruth,
    *,
    box_format: str = "cxcywh",
    class_cost: str = "focal",
    weights: Sequence[float] = (2.0, 5.0, 2.0),
    alpha: float | None = None,
    gamma: float | None = None,
) -> Tensor:
    """DETR's Hungarian matching: pair each image's boxes with its queries one to one, in all layers at once.

    A pair costs weights[0] * class cost + weights[1] * L1 distance in (cx, cy, w, h) - weights[2] * GIoU. With p the
    query's probability of the box's label, the class cost is -p for "softmax", and for "focal" it is
    (1 - alpha) p^gamma log(1 - p + 1e-8) - alpha (1 - p)^gamma log(p + 1e-8). `linear_assignment` solves them.

    A bad box, label or offset stops the step, as do true boxes in pixels beside predictions from 0 to 1. Where a
    prediction makes a cost NaN, that image's matches in that layer are 2^31 - 1, which `detr_loss` turns into NaN.

    Args:
        class_logits: [..., N, Q, C], for up to 4096 queries. The leading axes are layers, or groups of queries.
        pred_boxes: [..., N, Q, 4].
        truth: The boxes and labels of the N images.
        box_format: That of `pred_boxes`: "cxcywh" or "xyxy".
        class_cost: "focal" for a sigmoid over each class, or "softmax".
        weights: Of the class, L1 and GIoU costs. The original DETR has (1, 5, 2).
        alpha: For "focal", from 0 to 1. By default 0.25.
        gamma: For "focal". By default 2.

    Returns:
        [..., N, Q] int32: a box's index within its image, or -1 for background.

    Example:
        >>> truth = tk.GroundTruth.from_lists([torch.tensor([[0.5, 0.5, 0.9, 0.9]])], [torch.tensor([1])])
        >>> pred_boxes = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.4, 0.3]]])
        >>> tk.match_queries(torch.zeros(1, 2, 3), pred_boxes, truth)
        tensor([[-1,  0]], dtype=torch.int32)
    """
    options = parsing.cost_options(box_format, class_cost, weights, alpha, gamma)
    truth = parsing.match_inputs(class_logits, pred_boxes, truth, box_format)
    if uses_kernels(class_logits):
        return operators.match_queries(class_logits.detach(), pred_boxes.detach(), truth, options)[0]
    matches: Tensor = reference.match_queries(class_logits.detach(), pred_boxes.detach(), *truth, *options)
    return matches


def detr_loss(
    class_logits: Tensor,
    pred_boxes: Tensor,
    matches: Tensor,
    truth: GroundTruth,
    *,
    box_format: str = "cxcywh",
    class_loss: str = "focal",
    alpha: float | None = None,
    gamma: float | None = None,
    background_weight: float | None = None,
    normalizer: float | Tensor | None = None,
) -> DETRTerms:
    """The class, L1 and GIoU losses of DETR and its heirs, for all layers at once.

    The box terms are sums over the matched queries: of the L1 distance in (cx, cy, w, h), and of 1 - GIoU. The class
    term is a sum over all queries:

    - "focal": `sigmoid_focal_loss`, as in Deformable DETR.
    - "varifocal": binary cross entropy, as in RT-DETR. At a matched query's label, the target and the weight are the
      pair's IoU. Elsewhere the target is 0, and the weight is alpha * p^gamma. Targets and weights are held constant.
    - "softmax": cross entropy, as in DETR, with the last class for background. It is always divided by the sum of its
      queries' weights, which are 1 or `background_weight`.

    A bad box, label, offset or match stops the step. With checks on, that is a ValueError or an IndexError.

    Args:
        class_logits: [..., N, Q, C]. The leading axes are layers, or groups of queries.
        pred_boxes: [..., N, Q, 4].
        matches: [..., N, Q] integers: a box's index within its image, -1 for background, or -2 to ignore the query.
            Several queries may have one box, as in denoising. 2^31 - 1 makes the layer's losses and the query's
            gradients NaN.
        truth: The boxes and labels that `matches` refers to.
        box_format: That of `pred_boxes`: "cxcywh" or "xyxy".
        class_loss: One of the three above.
        alpha: By default 0.25 for "focal", and 0.75 for "varifocal".
        gamma: For those two. By default 2.
        background_weight: For "softmax". By default 0.1.
        normalizer: What divides the sums. By default the boxes of the batch, matched or not, or 1 if there are none.

    Returns:
        The named tuple (classification, l1, giou), each in the shape of the leading axes. They are in float32, or in
        float64 if a prediction is.

    Example:
        >>> truth = tk.GroundTruth.from_lists([torch.tensor([[0.5, 0.5, 0.9, 0.9]])], [torch.tensor([1])])
        >>> pred_boxes = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.4, 0.3]]])
        >>> tk.detr_loss(torch.zeros(1, 2, 3), pred_boxes, torch.tensor([[-1, 0]]), truth)
        DETRTerms(classification=tensor(0.6931), l1=tensor(0.1000), giou=tensor(0.2500))
    """
    options = parsing.loss_options(box_format, class_loss, alpha, gamma, background_weight)
    batch = parsing.loss_inputs(class_logits, pred_boxes, matches, truth, options)
    divisor = parse_normalizer(normalizer, "mean", class_logits)
    if uses_kernels(class_logits):
        return DETRTerms(*operators.DETR_LOSS.outputs(batch, divisor, options)[:3])
    return DETRTerms(*reference.detr_loss(batch, divisor, options))
