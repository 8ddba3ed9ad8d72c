from collections.abc import Sequence

from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.ops.detection import operators, parsing, reference
from tkernels.records import DetectionLoss, GroundTruth


def match_boxes(
    truth: GroundTruth,
    anchors: Tensor,
    *,
    rule: str = "threshold",
    threshold: float = 0.5,
    background_threshold: float | None = None,
) -> Tensor:
    """Match each anchor of each image with one of that image's boxes, by their intersection over union (IoU).

    Under every rule but "bipartite", an anchor takes its best box, the lowest on ties, if their IoU reaches
    `threshold`. The rules differ in what else they do for each box:

    - "threshold": nothing. This is torchvision's Matcher.
    - "low_quality": each anchor that ties for a box's highest IoU takes its own best box, as in RetinaNet.
    - "ssd": each box claims its best anchor, the lowest on ties. Of several claims, the last box's holds.
    - "bipartite" and "per_prediction": Paddle's greedy pairing, from the highest IoU down, in which a box that
      loses its best anchor moves on to its next best.

    A box that overlaps no anchor matches nothing. IoUs are in float32, or in float64 if boxes or anchors are.

    A NaN, infinite or inverted box or anchor stops the step, with ValueError if checks are on. So do offsets that
    decrease, and boxes and anchors of which one is in pixels and the other in fractions of the image. Boxes that
    declare another format are refused.

    Args:
        truth: The boxes of N images.
        anchors: [M, 4] as (x1, y1, x2, y2), or [N, M, 4] if the images do not share them.
        rule: One of the five above.
        threshold: Above 0 and at most 1. "bipartite" has none, and refuses any but the default.
        background_threshold: An unmatched anchor whose best IoU is at least this is ignored. By default none is.

    Returns:
        [N, M] int32: a box's index within its image, -1 for background, or -2 for an ignored anchor.

    Example:
        >>> truth = tk.GroundTruth.from_lists([torch.tensor([[0.0, 0.0, 4.0, 4.0]])], [torch.tensor([1])])
        >>> anchors = torch.tensor([[0.0, 0.0, 4.0, 5.0], [0.0, 0.0, 4.0, 9.0], [5.0, 5.0, 9.0, 9.0]])
        >>> tk.match_boxes(truth, anchors, background_threshold=0.4)
        tensor([[ 0, -2, -1]], dtype=torch.int32)
    """
    options = parsing.match_options(rule, threshold, background_threshold)
    inputs = parsing.match_inputs(truth, anchors)
    if uses_kernels(anchors):
        return operators.match_boxes(*inputs, options)[0]
    return reference.match_boxes(*inputs, options)


def ssd_loss(
    class_logits: Tensor,
    box_deltas: Tensor,
    matches: Tensor,
    truth: GroundTruth,
    anchors: Tensor,
    *,
    negative_ratio: float = 3.0,
    ceil_mode: bool = False,
    min_negatives: int = 0,
    background: int = 0,
    box_weights: Sequence[float] = (10.0, 10.0, 5.0, 5.0),
    reduction: str = "mean",
) -> DetectionLoss:
    """SSD's loss: cross entropy over the positives and the hardest negatives, and smooth L1 over the positives.

    Each image keeps its negative_ratio * positives background anchors with the highest cross entropy: at least
    `min_negatives`, at most all of them, and the lowest anchors on ties. Ignored anchors take no part.

    A bad box, label, offset or match stops the step, as does a bad anchor that is a positive. With checks on, that is
    a ValueError or an IndexError.

    Args:
        class_logits: [N, M, C], with the background among the classes.
        box_deltas: [N, M, 4]. For a box and its anchor, with centres c and sizes s, the target is
            box_weights * ((c - c_anchor) / s_anchor, log(s / s_anchor)).
        matches: [N, M] integers, as `match_boxes` gives them.
        truth: The boxes and labels that `matches` refers to.
        anchors: [M, 4] or [N, M, 4].
        negative_ratio: Its product with the positives is formed in float32, and rounded down.
        ceil_mode: Round it up instead, as torchvision does.
        min_negatives: Above 0, an image without boxes still trains the background.
        background: The class of the negatives.
        box_weights: For x, y, width and height: the reciprocals of Paddle's variances.
        reduction: "none" gives each image's sums, [N]. "sum" adds them. "mean" divides that by the positives of
            the whole batch, or by 1 if there are none.

    Returns:
        The named tuple (classification, regression), in float32, or in float64 if a prediction is.

    Example:
        >>> truth = tk.GroundTruth.from_lists([torch.tensor([[0.0, 0.0, 4.0, 4.0]])], [torch.tensor([1])])
        >>> anchors = torch.tensor([[0.0, 0.0, 4.0, 5.0], [5.0, 5.0, 9.0, 9.0]])
        >>> matches = tk.match_boxes(truth, anchors, rule="ssd")
        >>> tk.ssd_loss(torch.zeros(1, 2, 2), torch.zeros(1, 2, 4), matches, truth, anchors)
        DetectionLoss(classification=tensor(1.3863), regression=tensor(1.1157))
    """
    options = parsing.ssd_options(negative_ratio, ceil_mode, min_negatives, background, box_weights, reduction)
    batch = parsing.loss_inputs(class_logits, box_deltas, matches, truth, anchors)
    if options.background >= class_logits.shape[2]:
        raise ValueError(f"background must be below the class count, {class_logits.shape[2]}; got {background}")
    if uses_kernels(class_logits):
        return DetectionLoss(*operators.SSD_LOSS.outputs(batch, options)[:2])
    return DetectionLoss(*reference.ssd_loss(batch, options))


def retinanet_loss(
    class_logits: Tensor,
    box_deltas: Tensor,
    matches: Tensor,
    truth: GroundTruth,
    anchors: Tensor,
    *,
    alpha: float = 0.25,
    gamma: float = 2.0,
    box_loss: str = "l1",
    box_weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    reduction: str = "mean",
) -> DetectionLoss:
    """RetinaNet's loss: the sigmoid focal loss over the anchors that are not ignored, and a box loss over positives.

    With p the probability that a logit gives to its right answer, it costs -alpha * (1 - p)^gamma * log(p) at
    a positive anchor's label, and the same with 1 - alpha everywhere else.

    Bad input is treated as in `ssd_loss`, which also describes `box_deltas`, `matches`, `truth` and `anchors`.

    Args:
        class_logits: [N, M, C]. There is no background class, so label 0 is a real one.
        alpha: From 0 to 1.
        gamma: At least 0.
        box_loss: "l1" or "smooth_l1", which is quadratic below 1, compares the deltas with their targets. "iou",
            "giou", "diou" or "ciou" decodes the deltas, and compares that box with the true one as `box_iou_loss` does.
            A decoded width or height is capped at 1000 / 16 times the anchor's, and beyond that has no gradient.
        box_weights: For x, y, width and height. Decoding divides by them.
        reduction: "none" gives each image's sums, [N]. "sum" adds them. "mean" divides each by its own image's
            positives, or by 1 if it has none, and averages over the images.

    Returns:
        The named tuple (classification, regression), in float32, or in float64 if a prediction is.

    Example:
        >>> truth = tk.GroundTruth.from_lists([torch.tensor([[0.0, 0.0, 4.0, 4.0]])], [torch.tensor([0])])
        >>> anchors = torch.tensor([[0.0, 0.0, 4.0, 5.0], [5.0, 5.0, 9.0, 9.0]])
        >>> matches = tk.match_boxes(truth, anchors, rule="low_quality", background_threshold=0.4)
        >>> tk.retinanet_loss(torch.zeros(1, 2, 1), torch.zeros(1, 2, 4), matches, truth, anchors)
        DetectionLoss(classification=tensor(0.1733), regression=tensor(0.3231))
    """
    options = parsing.retinanet_options(alpha, gamma, box_loss, box_weights, reduction)
    batch = parsing.loss_inputs(class_logits, box_deltas, matches, truth, anchors)
    if uses_kernels(class_logits):
        return DetectionLoss(*operators.RETINANET_LOSS.outputs(batch, options)[:2])
    return DetectionLoss(*reference.retinanet_loss(batch, options))
