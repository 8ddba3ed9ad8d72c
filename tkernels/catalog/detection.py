"""The contract tests and the benchmark pass tensors by name, and go back through one value.

So each op comes here with its GroundTruth spelt out, and a loss as a training step takes it: matched first unless
matches are given, and with its two terms added.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog import detection_eager
from tkernels.catalog.detection_eager import BOXES_PER_IMAGE
from tkernels.catalog.spec import Arguments, Case, Goal, Op, Sampler, Shape, Workload, standing_for
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.ops.detection import api, parsing
from tkernels.records import DetectionLoss, GroundTruth

# Batch, anchors and classes of torchvision's COCO models. RetinaNet's anchors are those of 800 by 800 pixels.
SSD300 = (32, 8732, 91)
RETINANET_800 = (8, 120087, 91)


@standing_for(api.match_boxes)
def _match_boxes(anchors: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, **options: Any) -> tuple[Tensor]:
    return (api.match_boxes(GroundTruth(boxes, labels, offsets), anchors, **options),)


def _training_loss(loss: Callable[..., DetectionLoss], **matching: Any) -> Callable[..., Tensor]:
    @standing_for(loss)
    def total(
        class_logits: Tensor,
        box_deltas: Tensor,
        boxes: Tensor,
        labels: Tensor,
        offsets: Tensor,
        anchors: Tensor,
        matches: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        truth = GroundTruth(boxes, labels, offsets)
        if matches is None:
            parsing.require_predictions(class_logits, box_deltas, anchors)
            matches = api.match_boxes(truth, anchors, **matching)
        classification, regression = loss(class_logits, box_deltas, matches, truth, anchors, **options)
        return classification + regression

    return total


def _scene(draw: Sampler, images: int, count: int, classes: int, dtype: torch.dtype) -> Arguments:
    """Each box is near an anchor. Whole coordinates under 256 are exact in every type, so all types match alike."""
    corners = draw.integers((count, 2), 0, 200)
    anchors = torch.cat([corners, corners + draw.integers((count, 2), 12, 48)], 1)
    rows = images * BOXES_PER_IMAGE
    return {
        "anchors": anchors.to(dtype),
        "boxes": (anchors[draw.integers((rows,), 0, count)] + draw.integers((rows, 4), -5, 6)).to(acc_dtype(dtype)),
        "labels": draw.integers((rows,), min(1, classes - 1), classes),
        "offsets": torch.arange(images + 1, device=draw.device) * BOXES_PER_IMAGE,
    }


def _matching(shared: bool = True, **options: Any) -> Callable[[Sampler, Shape], Arguments]:
    def make(draw: Sampler, shape: Shape) -> Arguments:
        scene = _scene(draw, shape[0], shape[1], 2, draw.dtype)
        if not shared:
            scene["anchors"] = scene["anchors"] + draw.integers((shape[0], 1, 1), 0, 8)
        return scene | options

    return make


def _unmatched(draw: Sampler, shape: Shape) -> Arguments:
    images, count, classes = shape
    predictions = {"class_logits": draw.normal(shape), "box_deltas": draw.normal((images, count, 4))}
    return predictions | _scene(draw, images, count, classes, acc_dtype(draw.dtype))


def _matched(**options: Any) -> Callable[[Sampler, Shape], Arguments]:
    """About one anchor in eight is a positive, and one in twenty is ignored."""

    def make(draw: Sampler, shape: Shape) -> Arguments:
        lot = draw.integers(shape[:2], 0, 8 * BOXES_PER_IMAGE)
        matches = torch.where(lot < BOXES_PER_IMAGE, lot, torch.where(lot < BOXES_PER_IMAGE + 3, -2, -1))
        return _unmatched(draw, shape) | {"matches": matches.int()} | options

    return make


def _scaled_to(model: Shape, elements: int) -> Shape:
    """The model's own shape wherever that is about as large, and else fewer images, and then fewer anchors."""
    images, anchors, classes = model
    rows = max(elements // classes, 64)
    return model if 2 * rows >= images * anchors else (max(rows // anchors, 1), min(rows, anchors), classes)


def _min_traffic(arguments: Arguments) -> int:
    """Read the logits, the boxes and any matches, and write both gradients. Few deltas need be read."""
    sizes = {name: footprint(value) for name, value in arguments.items() if torch.is_tensor(value)}
    return sum(sizes.values()) + sizes["class_logits"] - (sizes["anchors"] if "matches" in sizes else 0)


def _loss_op(function: Callable[..., Tensor], eager: Callable[..., Tensor], model: Shape, **fields: Any) -> Op:
    elements = model[0] * model[1] * model[2]
    return Op(
        function,
        eager,
        workloads=[Workload("from boxes", torch.float32, lambda size: _scaled_to(model, size), 2**16, real=model)],
        shape_of=lambda arguments: arguments["class_logits"].shape,
        few_rows=lambda shape: (1, min(shape[1], 2**17 // shape[2] + 1), shape[2]),
        min_traffic=_min_traffic,
        axes="images, anchors and classes",
        ranks=range(3, 4),
        differentiable=("class_logits", "box_deltas"),
        labels=(("matches", BOXES_PER_IMAGE), ("labels", -1)),
        goals=[Goal("from boxes", "torchvision", 10, range(elements, elements + 1))],
        traits=("per image",),
        **fields,
    )


MATCH_BOXES = Op(
    _match_boxes,
    detection_eager.match_boxes,
    # The case "from boxes" of ssd_loss has the rule "ssd".
    cases={
        "low quality": Case((1, 75), _matching(rule="low_quality", background_threshold=0.4)),
        "per prediction": Case((2, 19), _matching(shared=False, rule="per_prediction", threshold=0.3)),
    },
    workloads=[
        Workload("low quality", torch.float32, lambda size: _scaled_to((64, 120087, 1), size)[:2], max_counted=2**12)
    ],
    min_traffic=lambda arguments: (
        sum(footprint(arguments[name]) for name in ("anchors", "boxes", "offsets"))
        + 4 * (len(arguments["offsets"]) - 1) * arguments["anchors"].shape[-2]
    ),
    shape_of=lambda arguments: (len(arguments["truth"].offsets) - 1, arguments["anchors"].shape[-2]),
    few_rows=lambda shape: (1, min(shape[1], 2**12)),
    axes="images and anchors",
    ranks=range(2, 3),
    differentiable=(),
    options={"threshold": [0.5, 0.625]},
    flops=lambda arguments: 12 * len(arguments["boxes"]) * arguments["anchors"].shape[-2],
    baselines={"torchvision": detection_eager.torchvision_matcher},
    traits=("per image",),
)
SSD_LOSS = _loss_op(
    _training_loss(api.ssd_loss, rule="ssd"),
    detection_eager.ssd_loss,
    SSD300,
    cases={
        "matched, with options": Case(
            (1, 75, 5),
            _matched(
                negative_ratio=1.5,
                ceil_mode=True,
                min_negatives=5,
                box_weights=(8.0, 4.0, 2.0, 1.0),
                reduction="none",
            ),
        ),
        "from boxes": Case((2, 37, 65), _unmatched),
    },
    options={
        "negative_ratio": [0.5, 7.0],
        "ceil_mode": [False, True],
        "min_negatives": [1, 1000],
        "box_weights": [(1.0, 2.0, 3.0, 4.0)],
    },
    flops=lambda arguments: 5 * arguments["class_logits"].numel(),
    baselines={"torchvision": detection_eager.torchvision_ssd},
)
RETINANET_LOSS = _loss_op(
    _training_loss(api.retinanet_loss, rule="low_quality", background_threshold=0.4),
    detection_eager.retinanet_loss,
    RETINANET_800,
    cases={
        "matched, with options": Case(
            (1, 75, 5), _matched(alpha=0.375, gamma=1.5, box_weights=(8.0, 4.0, 2.0, 1.0), reduction="none")
        ),
        "from boxes": Case((2, 37, 65), _unmatched),
        # ssd_loss reaches smooth L1, and box_iou_loss the other overlaps.
        "giou": Case((1, 75, 5), _matched(box_loss="giou", box_weights=(8.0, 4.0, 2.0, 1.0))),
    },
    options={"alpha": [0.5, 0.75], "gamma": [0.0, 1.5], "box_weights": [(1.0, 2.0, 3.0, 4.0)]},
    flops=lambda arguments: 30 * arguments["class_logits"].numel(),
    baselines={"torchvision": detection_eager.torchvision_retinanet},
)
