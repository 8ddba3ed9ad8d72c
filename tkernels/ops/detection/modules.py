"""Modules that match and then compute a loss."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tkernels.host.module import Loss
from tkernels.ops.detection import parsing
from tkernels.ops.detection.api import DetectionLoss, match_boxes, retinanet_loss, ssd_loss
from tkernels.ops.detection.truth import GroundTruth


class _MatchingLoss(Loss):
    def __init__(self, rule: str, threshold: float, background_threshold: float | None) -> None:
        super().__init__()
        parsing.match_options(rule, threshold, background_threshold)
        self.rule = rule
        self.threshold = threshold
        self.background_threshold = background_threshold

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored module may have a threshold beside the rule that takes none."""
        threshold = 0.5 if state["rule"] == "bipartite" else state["threshold"]
        super().__setstate__({**state, "threshold": threshold})  # type: ignore[no-untyped-call]

    def _match(self, class_logits: Tensor, box_deltas: Tensor, truth: GroundTruth, anchors: Tensor) -> Tensor:
        parsing.require_predictions(class_logits, box_deltas, anchors)
        return match_boxes(
            truth, anchors, rule=self.rule, threshold=self.threshold, background_threshold=self.background_threshold
        )


class SSDLoss(_MatchingLoss):
    """`tkernels.match_boxes` and then `tkernels.ssd_loss`, with the options of both."""

    def __init__(
        self,
        *,
        rule: str = "ssd",
        threshold: float = 0.5,
        background_threshold: float | None = None,
        negative_ratio: float = 3.0,
        ceil_mode: bool = False,
        min_negatives: int = 0,
        background: int = 0,
        box_weights: Sequence[float] = (10.0, 10.0, 5.0, 5.0),
        reduction: str = "mean",
    ) -> None:
        super().__init__(rule, threshold, background_threshold)
        options = parsing.ssd_options(negative_ratio, ceil_mode, min_negatives, background, box_weights, reduction)
        self.negative_ratio = negative_ratio
        self.ceil_mode = ceil_mode
        self.min_negatives = min_negatives
        self.background = background
        self.box_weights = tuple(box_weights)
        self.reduction = options.reduction

    def forward(self, class_logits: Tensor, box_deltas: Tensor, truth: GroundTruth, anchors: Tensor) -> DetectionLoss:
        return ssd_loss(
            class_logits,
            box_deltas,
            self._match(class_logits, box_deltas, truth, anchors),
            truth,
            anchors,
            negative_ratio=self.negative_ratio,
            ceil_mode=self.ceil_mode,
            min_negatives=self.min_negatives,
            background=self.background,
            box_weights=self.box_weights,
            reduction=self.reduction,
        )


class RetinaNetLoss(_MatchingLoss):
    """`tkernels.match_boxes` and then `tkernels.retinanet_loss`, with the options of both."""

    # Older pickles lack the attribute.
    box_loss = "l1"

    def __init__(
        self,
        *,
        rule: str = "low_quality",
        threshold: float = 0.5,
        background_threshold: float | None = 0.4,
        alpha: float = 0.25,
        gamma: float = 2.0,
        box_loss: str = "l1",
        box_weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
        reduction: str = "mean",
    ) -> None:
        super().__init__(rule, threshold, background_threshold)
        options = parsing.retinanet_options(alpha, gamma, box_loss, box_weights, reduction)
        self.alpha = alpha
        self.gamma = gamma
        self.box_loss = box_loss
        self.box_weights = tuple(box_weights)
        self.reduction = options.reduction

    def forward(self, class_logits: Tensor, box_deltas: Tensor, truth: GroundTruth, anchors: Tensor) -> DetectionLoss:
        return retinanet_loss(
            class_logits,
            box_deltas,
            self._match(class_logits, box_deltas, truth, anchors),
            truth,
            anchors,
            alpha=self.alpha,
            gamma=self.gamma,
            box_loss=self.box_loss,
            box_weights=self.box_weights,
            reduction=self.reduction,
        )
