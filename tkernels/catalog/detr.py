"""As in `catalog.detection`, the truth is spelt out, and a loss is matched first unless matches are given.

A shape is that of one layer. The cases that the benchmark runs have a decoder's layers in front of it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog import detr_baselines, detr_eager
from tkernels.catalog.spec import Arguments, Case, Goal, Op, Sampler, Shape, Workload, standing_for
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.ops.detr import api
from tkernels.records import GroundTruth

# Batch, queries and classes of Deformable DETR and RT-DETR on COCO.
COCO = (16, 300, 80)
DECODER = (6,)


@standing_for(api.linear_assignment)
def _linear_assignment(cost: Tensor, offsets: Tensor | None = None) -> tuple[Tensor]:
    return (api.linear_assignment(cost, offsets),)


@standing_for(api.match_queries)
def _match_queries(
    class_logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, **options: Any
) -> tuple[Tensor]:
    return (api.match_queries(class_logits, pred_boxes, GroundTruth(boxes, labels, offsets), **options),)


@standing_for(api.detr_loss)
def _detr_loss(
    class_logits: Tensor,
    pred_boxes: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    matches: Tensor | None = None,
    **options: Any,
) -> Tensor:
    truth = GroundTruth(boxes, labels, offsets)
    if matches is None:
        matches = api.match_queries(class_logits, pred_boxes, truth)
    classification, l1, giou = api.detr_loss(class_logits, pred_boxes, matches, truth, **options)
    return classification + l1 + giou


def _boxes_per_image(queries: int) -> int:
    return max(queries // 12, 2)


def _planted_costs(draw: Sampler, shape: Shape) -> Tensor:
    """Small whole numbers, exact in every type, with one cheapest matching. Taking each row's least would miss it.

    They are a row's dual, less a column's, plus a slack that is 0 only for that matching.
    """
    *problems, rows, columns = shape
    if rows > columns:
        return _planted_costs(draw, (*problems, columns, rows)).mT.contiguous()
    row_of_column = draw.integers((*problems, 1, columns), 0, 2**31).argsort(-1)
    is_planted = row_of_column == torch.arange(rows, device=draw.device)[:, None]
    price = torch.where(row_of_column < rows, draw.integers(row_of_column.shape, 0, 32), 0)
    slack = torch.where(is_planted, 0, draw.integers(shape, 1, 128))
    return (draw.integers((*problems, rows, 1), 0, 64) - price + slack).to(draw.dtype)


def _dense_costs(draw: Sampler, shape: Shape) -> Arguments:
    return {"cost": _planted_costs(draw, shape)}


def _stacked_costs(draw: Sampler, shape: Shape) -> Arguments:
    images, rows, _ = shape
    offsets = torch.arange(images + 1, device=draw.device) * rows
    return {"cost": _planted_costs(draw, (1, *shape)).flatten(1, 2), "offsets": offsets}


def _scene(layers: Shape = (), **options: Any) -> Callable[[Sampler, Shape], Arguments]:
    def make(draw: Sampler, shape: Shape) -> Arguments:
        images, queries, classes = shape
        per_image = _boxes_per_image(queries)
        if options.get("class_loss") == "softmax":
            # One of them is the background.
            classes = max(classes, 2)
        exact = Sampler(acc_dtype(draw.dtype), draw.device, seed=images + queries)
        pred_boxes = _boxes(exact, (*layers, images, queries), options.get("box_format", "cxcywh"))
        return {
            "class_logits": draw.normal((*layers, images, queries, classes), mean=-1),
            "pred_boxes": pred_boxes.to(draw.dtype),
            "boxes": _boxes(exact, (images * per_image,), "xyxy"),
            "labels": draw.integers((images * per_image,), 0, max(classes - 1, 1)),
            "offsets": torch.arange(images + 1, device=draw.device) * per_image,
        } | options

    return make


def _boxes(draw: Sampler, shape: Shape, box_format: str) -> Tensor:
    centre, size = draw.uniform((*shape, 2), 0.25, 0.75), draw.uniform((*shape, 2), 0.1, 0.5)
    return torch.cat([centre, size] if box_format == "cxcywh" else [centre - size / 2, centre + size / 2], -1)


def _matched(layers: Shape = (), **options: Any) -> Callable[[Sampler, Shape], Arguments]:
    """Many queries are positives, as in denoising, and some are ignored."""

    def make(draw: Sampler, shape: Shape) -> Arguments:
        matches = draw.integers((*layers, *shape[:2]), -2, _boxes_per_image(shape[1]))
        matches[..., :1] = 0
        return _scene(layers, **options)(draw, shape) | {"matches": matches.int()}

    return make


def _scaled(elements: int) -> Shape:
    """COCO's shape wherever that is about as large, and else fewer images, and then fewer queries."""
    images, queries, classes = COCO
    rows = max(elements // classes // math.prod(DECODER), 24)
    return COCO if 2 * rows >= images * queries else (max(rows // queries, 1), min(rows, queries), classes)


def _footprints(arguments: Arguments) -> int:
    return sum(footprint(value) for value in arguments.values() if torch.is_tensor(value))


def _problems_and_queries(cost: Tensor, offsets: Tensor | None) -> tuple[int, int]:
    return math.prod(cost.shape[:-2]) * (1 if offsets is None else len(offsets) - 1), cost.shape[-1]


def _assignment_shape(arguments: Arguments) -> Shape:
    problems, queries = _problems_and_queries(arguments["cost"], arguments["offsets"])
    return problems, _boxes_per_image(queries), queries


def _matching_traffic(arguments: Arguments) -> int:
    """Read the boxes and the logits of their labels, and write the matches."""
    logits: Tensor = arguments["class_logits"]
    per_query = min(_boxes_per_image(logits.shape[-2]), logits.shape[-1]) * logits.itemsize + 4
    return _footprints(arguments) - footprint(logits) + math.prod(logits.shape[:-1]) * per_query


_OF_PREDICTIONS: dict[str, Any] = {
    "axes": "images, queries and classes",
    "ranks": range(3, 4),
    "elements": lambda shape: math.prod((*DECODER, *shape)),
    # To the kernels, another layer is as more images.
    "shape_of": lambda arguments: arguments["class_logits"].flatten(0, -3).shape,
    "few_rows": lambda shape: (1, *shape[1:]),
}

LINEAR_ASSIGNMENT = Op(
    _linear_assignment,
    detr_eager.linear_assignment,
    cases={"dense": Case((1, 5, 9), _dense_costs), "stacked": Case((2, 5, 3), _stacked_costs)},
    workloads=[
        Workload("stacked", torch.float32, lambda size: (max(size // 15000, 1), 50, 300), 2**14, real=(112, 50, 300))
    ],
    min_traffic=lambda arguments: (
        _footprints(arguments) + 4 * math.prod(_problems_and_queries(arguments["cost"], arguments.get("offsets")))
    ),
    axes="problems, rows and columns",
    ranks=range(3, 4),
    shape_of=_assignment_shape,
    few_rows=lambda shape: (1, *shape[1:]),
    differentiable=(),
    traits=("per image", "solver"),
)
MATCH_QUERIES = Op(
    _match_queries,
    detr_eager.match_queries,
    cases={
        "focal": Case((1, 35, 5), _scene()),
        "softmax": Case((1, 9, 19), _scene(class_cost="softmax", box_format="xyxy")),
        "decoder": Case((1, 3, 5), _scene(DECODER)),
    },
    workloads=[Workload("decoder", torch.float32, _scaled, 2**14, real=COCO)],
    min_traffic=_matching_traffic,
    differentiable=(),
    labels=(("labels", -1),),
    options={"weights": [(1.0, 5.0, 2.0), (4.0, 0.5, 1.0)]},
    baselines={"transformers": detr_baselines.transformers_matcher},
    traits=("per image", "solver"),
    **_OF_PREDICTIONS,
)
DETR_LOSS = Op(
    _detr_loss,
    detr_eager.detr_loss,
    cases={
        "focal": Case((1, 35, 19), _matched()),
        "varifocal": Case((1, 9, 5), _matched((2,), class_loss="varifocal", alpha=0.5, gamma=1.5)),
        "softmax": Case((2, 9, 19), _matched(class_loss="softmax", box_format="xyxy", background_weight=0.25)),
        "decoder": Case((1, 3, 5), _scene(DECODER, class_loss="varifocal")),
    },
    workloads=[Workload("decoder", torch.float32, _scaled, 2**14, real=COCO)],
    min_traffic=lambda arguments: (
        _footprints(arguments) + footprint(arguments["class_logits"]) + footprint(arguments["pred_boxes"])
    ),
    differentiable=("class_logits", "pred_boxes"),
    labels=(("matches", -3), ("labels", -1)),
    options={"normalizer": [0.5, 7.0]},
    flops=lambda arguments: 30 * arguments["class_logits"].numel(),
    baselines={"transformers": detr_baselines.transformers_loss, "stacked torch": detr_baselines.stacked_torch},
    goals=[Goal("decoder", "transformers", 10, range(math.prod((*DECODER, *COCO)), 2**63), clock="wall")],
    traits=("per image", "softmax"),
    **_OF_PREDICTIONS,
)
