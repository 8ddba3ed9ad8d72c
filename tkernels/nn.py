"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import _migrations
from tkernels.host import arguments
from tkernels.host.labels import parse_ignore_index
from tkernels.host.reduction import parse_reduction
from tkernels.lm_head import LMHead
from tkernels.ops.box_iou.api import box_iou_loss, parse_box_iou_options
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.cross_entropy.linear import linear_cross_entropy
from tkernels.ops.cross_entropy.reference import options_for
from tkernels.ops.detection import parsing
from tkernels.ops.detection.api import match_boxes, retinanet_loss, ssd_loss
from tkernels.ops.detr.api import detr_loss, match_queries
from tkernels.ops.detr.parsing import cost_options, loss_options
from tkernels.ops.distill.api import distill_loss, linear_distill_loss
from tkernels.ops.distill.reference import parse_distill_options
from tkernels.ops.gamma.api import gamma_nll_loss
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.multi_margin.api import multi_margin_loss, parse_multi_margin_options
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.sigmoid.api import binary_cross_entropy_with_logits, parse_focus, sigmoid_focal_loss
from tkernels.ops.token_stats.options import parse_stats
from tkernels.records import DetectionLoss, DETRTerms, GroundTruth, LinearTeacher, TopKTeacher
from tkernels.templates.linear_head.layer import parse_budget
from tkernels.templates.rows.batch import RowOptions, parse_row_options

__all__ = [
    "BCEWithLogitsLoss",
    "BoxIoULoss",
    "CrossEntropyLoss",
    "DETRLoss",
    "DistillLoss",
    "GammaNLLLoss",
    "HingeLoss",
    "LMHead",
    "LinearCrossEntropyLoss",
    "LinearDistillLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "RetinaNetLoss",
    "SSDLoss",
    "SigmoidFocalLoss",
]


class _Loss(torch.nn.Module):
    """Each argument of a subclass's constructor is an attribute. All but the weights are its function's options."""

    _option_names: tuple[str, ...] = ("reduction",)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A user's subclass has arguments of its own, which are no options.
        if cls.__module__ == __name__:
            cls._option_names = tuple(x for x in inspect.signature(cls).parameters if x not in ("weight", "pos_weight"))

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = parse_reduction(reduction)

    def __getstate__(self) -> dict[str, Any]:
        return _migrations.versioned(super().__getstate__())  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.upgrade_loss(type(self), state))  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


class _WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, reduction: str, types: arguments.Types = arguments.FLOATS) -> None:
        super().__init__(reduction=reduction)
        if weight is not None:
            arguments.require_tensor("weight", weight, types)
        self.register_buffer("weight", weight)


class _ClassLoss(_WeightedLoss):
    def __init__(self, weight: Tensor | None, ignore_index: int | None, reduction: str) -> None:
        super().__init__(weight, reduction)
        if weight is not None and weight.ndim != 1:
            raise ValueError(f"weight must have shape [classes]; got {list(weight.shape)}")
        self.ignore_index = parse_ignore_index(ignore_index)


class _SoftmaxLoss(_ClassLoss):
    def __init__(self, weight: Tensor | None, row_options: RowOptions, label_smoothing: float, z_loss: float) -> None:
        super().__init__(weight, row_options.ignore_index, row_options.reduction)
        no_input = torch.empty(0, device="cpu")
        parse_row_options(row_options, no_input, dim=0)
        options_for(label_smoothing, z_loss, no_input, None)
        self.label_smoothing = label_smoothing
        self.logit_scale = row_options.logit_scale
        self.softcap = row_options.softcap
        self.z_loss = z_loss


class CrossEntropyLoss(_SoftmaxLoss):
    """`tkernels.cross_entropy` as a module. `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        dim: int = 1,
        inplace: bool = False,
    ) -> None:
        super().__init__(
            weight, RowOptions(ignore_index, reduction, None, logit_scale, softcap), label_smoothing, z_loss
        )
        self.dim = arguments.integer("dim", dim)
        self.inplace = arguments.flag("inplace", inplace)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, self.weight, normalizer=normalizer, **self._options())


class LinearCrossEntropyLoss(_SoftmaxLoss):
    """`tkernels.linear_cross_entropy` as a module. `weight` is a buffer, and the head stays the model's."""

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        logits_dtype: torch.dtype | None = None,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
        stats: Sequence[str] = (),
    ) -> None:
        super().__init__(
            weight, RowOptions(ignore_index, reduction, None, logit_scale, softcap), label_smoothing, z_loss
        )
        parse_budget(memory_budget)
        if logits_dtype not in (None, *arguments.FLOATS.members):
            raise ValueError(f"logits_dtype must be None or a float type, such as torch.float32; got {logits_dtype!r}")
        self.logits_dtype = logits_dtype
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)
        self.stats = parse_stats(stats)

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        token_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        given: dict[str, Any] = {"linear_bias": linear_bias, "token_weight": token_weight, "normalizer": normalizer}
        return linear_cross_entropy(input, linear_weight, target, weight=self.weight, **given, **self._options())


class NLLLoss(_ClassLoss):
    """`tkernels.nll_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        log_input: bool = True,
        dim: int = 1,
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.log_input = arguments.flag("log_input", log_input)
        self.dim = arguments.integer("dim", dim)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return nll_loss(input, target, self.weight, normalizer=normalizer, **self._options())


class MultiMarginLoss(_ClassLoss):
    """`tkernels.multi_margin_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        rule: str = "sum",
        margin: float = 1.0,
        squared: bool = False,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, ignore_index, reduction)
        self.rule, self.margin, self.squared = parse_multi_margin_options(rule, margin, squared)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return multi_margin_loss(input, target, self.weight, normalizer=normalizer, **self._options())


class _DivergenceLoss(_Loss):
    def __init__(
        self,
        divergence: str,
        beta: float | None,
        temperature: float,
        hard_weight: float,
        stats: Sequence[str],
        row_options: RowOptions,
    ) -> None:
        super().__init__(reduction=row_options.reduction)
        no_input = torch.empty(0, device="cpu")
        parse_row_options(row_options, no_input, dim=0)
        parse_distill_options(divergence, beta, temperature, hard_weight, no_input)
        self.divergence = divergence
        self.beta = beta
        self.temperature = temperature
        self.hard_weight = hard_weight
        self.ignore_index = row_options.ignore_index
        self.logit_scale = row_options.logit_scale
        self.softcap = row_options.softcap
        self.stats = parse_stats(stats)


class DistillLoss(_DivergenceLoss):
    """`tkernels.distill_loss` as a module."""

    def __init__(
        self,
        *,
        divergence: str = "kl",
        beta: float | None = None,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        stats: Sequence[str] = (),
        ignore_index: int | None = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        inplace: bool = False,
    ) -> None:
        row_options = RowOptions(ignore_index, reduction, None, logit_scale, softcap)
        super().__init__(divergence, beta, temperature, hard_weight, stats, row_options)
        self.inplace = arguments.flag("inplace", inplace)

    def forward(
        self,
        input: Tensor,
        teacher: Tensor | TopKTeacher,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        return distill_loss(input, teacher, target, normalizer=normalizer, **self._options())


class LinearDistillLoss(_DivergenceLoss):
    """`tkernels.linear_distill_loss` as a module. The heads stay the models'."""

    def __init__(
        self,
        *,
        divergence: str = "kl",
        beta: float | None = None,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        stats: Sequence[str] = (),
        ignore_index: int | None = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
    ) -> None:
        row_options = RowOptions(ignore_index, reduction, None, logit_scale, softcap)
        super().__init__(divergence, beta, temperature, hard_weight, stats, row_options)
        parse_budget(memory_budget)
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        teacher: Tensor | LinearTeacher | TopKTeacher,
        target: Tensor | None = None,
        *,
        linear_bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        given = {"linear_bias": linear_bias, "normalizer": normalizer, **self._options()}
        return linear_distill_loss(input, linear_weight, teacher, target, **given)


class HingeLoss(_WeightedLoss):
    """`tkernels.hinge_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        *,
        margin: float = 1.0,
        squared: bool = False,
        weight: Tensor | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        self.margin = arguments.finite_number("margin", margin)
        self.squared = arguments.flag("squared", squared)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return hinge_loss(input, target, weight=self.weight, normalizer=normalizer, **self._options())


class BCEWithLogitsLoss(_WeightedLoss):
    """`tkernels.binary_cross_entropy_with_logits` as a module. `weight` and `pos_weight` are buffers."""

    pos_weight: Tensor | None

    def __init__(
        self, weight: Tensor | None = None, *, pos_weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        if pos_weight is not None:
            arguments.require_tensor("pos_weight", pos_weight, arguments.REALS)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, pos_weight=self.pos_weight, normalizer=normalizer, **self._options()
        )


class SigmoidFocalLoss(_WeightedLoss):
    """`tkernels.sigmoid_focal_loss` as a module. `weight` is a buffer."""

    def __init__(
        self,
        *,
        alpha: float | None = 0.25,
        gamma: float = 2.0,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, reduction, arguments.REALS)
        self.alpha, self.gamma = parse_focus(alpha, gamma)
        self.ignore_index = parse_ignore_index(ignore_index)

    def forward(self, input: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> Tensor:
        return sigmoid_focal_loss(input, target, weight=self.weight, normalizer=normalizer, **self._options())


class BoxIoULoss(_Loss):
    """`tkernels.box_iou_loss` as a module. `weight` belongs to a batch's pairs, so goes to the call."""

    def __init__(self, *, kind: str = "giou", eps: float = 1e-7, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.kind, self.eps = parse_box_iou_options(kind, eps)

    def forward(
        self, input: Tensor, target: Tensor, *, weight: Tensor | None = None, normalizer: float | Tensor | None = None
    ) -> Tensor:
        return box_iou_loss(input, target, weight=weight, normalizer=normalizer, **self._options())


class GammaNLLLoss(_Loss):
    """`tkernels.gamma_nll_loss` as a module. `weight` belongs to the samples, so goes to the call."""

    def forward(
        self,
        concentration: Tensor | float,
        rate: Tensor | float,
        time: Tensor | float,
        event: Tensor | None = None,
        *,
        weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return gamma_nll_loss(
            concentration, rate, time, event, weight=weight, reduction=self.reduction, normalizer=normalizer
        )


class _MatchingLoss(_Loss):
    def __init__(self, rule: str, threshold: float, background_threshold: float | None) -> None:
        super().__init__()
        parsing.match_options(rule, threshold, background_threshold)
        self.rule = rule
        self.threshold = threshold
        self.background_threshold = background_threshold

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


class DETRLoss(_Loss):
    """`tkernels.match_queries` and then `tkernels.detr_loss`, with the options of both.

    The matcher's `weights`, `alpha` and `gamma` start with `cost_`. By default `class_cost` is "softmax" if
    `class_loss` is, and else "focal".
    """

    def __init__(
        self,
        *,
        box_format: str = "cxcywh",
        class_loss: str = "focal",
        alpha: float | None = None,
        gamma: float | None = None,
        background_weight: float | None = None,
        class_cost: str | None = None,
        cost_weights: Sequence[float] = (2.0, 5.0, 2.0),
        cost_alpha: float | None = None,
        cost_gamma: float | None = None,
    ) -> None:
        super().__init__()
        loss_options(box_format, class_loss, alpha, gamma, background_weight)
        if class_cost is None:
            class_cost = "softmax" if class_loss == "softmax" else "focal"
        cost_options(box_format, class_cost, cost_weights, cost_alpha, cost_gamma, prefix="cost_")
        self.box_format = box_format
        self.class_loss = class_loss
        self.alpha = alpha
        self.gamma = gamma
        self.background_weight = background_weight
        self.class_cost = class_cost
        self.cost_weights = tuple(cost_weights)
        self.cost_alpha = cost_alpha
        self.cost_gamma = cost_gamma

    def forward(
        self, class_logits: Tensor, pred_boxes: Tensor, truth: GroundTruth, *, normalizer: float | Tensor | None = None
    ) -> DETRTerms:
        matches = match_queries(
            class_logits,
            pred_boxes,
            truth,
            box_format=self.box_format,
            class_cost=self.class_cost,
            weights=self.cost_weights,
            alpha=self.cost_alpha,
            gamma=self.cost_gamma,
        )
        return detr_loss(
            class_logits,
            pred_boxes,
            matches,
            truth,
            box_format=self.box_format,
            class_loss=self.class_loss,
            alpha=self.alpha,
            gamma=self.gamma,
            background_weight=self.background_weight,
            normalizer=normalizer,
        )
