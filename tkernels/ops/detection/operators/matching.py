import math

import torch
from torch import Tensor

from tkernels._triton import tl
from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import operand
from tkernels.launcher.plan import Problem, Variant, ceil_div
from tkernels.ops.detection.kernels.matching import BEST_ANCHORS, MATCH_ANCHORS, PAIR_GREEDILY
from tkernels.ops.detection.options import PADDLE_EPSILON, PADDLE_MIN_IOU, PADDLE_RULES, MatchOptions


@Operator
def match_boxes(boxes: Tensor, offsets: Tensor, anchors: Tensor, options: MatchOptions) -> Outputs:
    images, count, _ = anchors.shape
    matches = anchors.new_empty((images, count), dtype=torch.int32)
    yield [matches]

    if matches.numel() == 0:
        return
    device, rows, paddle = anchors.device, boxes.shape[0], options.rule in PADDLE_RULES
    dtype = acc_dtype(torch.promote_types(boxes.dtype, anchors.dtype))
    problem = Problem((images, count, ceil_div(rows, images)), dtype)
    common: dict[str, object] = {
        "boxes": operand(boxes),
        "offsets": operand(offsets),
        "anchors": operand(anchors),
        "rows": rows,
        "count": count,
        "EPSILON": PADDLE_EPSILON if paddle else 0,
        "enable_fp_fusion": False,
    }

    best_ious = best_anchors = parts = None
    if options.rule != "threshold":
        plan = plan_on(BEST_ANCHORS, problem, device)
        parts = plan.grid[1]
        best_ious = boxes.new_empty((rows, parts), dtype=dtype)
        best_anchors = torch.empty_like(best_ious, dtype=torch.int32 if count < 2**31 else torch.int64)
        launch_kernel(BEST_ANCHORS, plan, device, best_ious=best_ious, best_anchors=best_anchors, **common)

    taken = torch.empty_like(matches, dtype=torch.int8) if paddle else None
    common |= {"best_ious": best_ious, "best_anchors": best_anchors, "parts": parts, "matches": matches, "taken": taken}
    threshold, background_threshold = _thresholds(options)
    claims = None if paddle or options.rule == "threshold" else options.rule
    launch_kernel(
        MATCH_ANCHORS,
        plan_on(MATCH_ANCHORS, problem._replace(variant=Variant(mode=claims or "")), device),
        device,
        images=images,
        threshold=threshold,
        background_threshold=background_threshold,
        CLAIMS=claims,
        DTYPE=tl.float64 if dtype == torch.float64 else tl.float32,
        **common,
    )
    if paddle:
        launch_kernel(PAIR_GREEDILY, plan_on(PAIR_GREEDILY, problem, device), device, **common)


def _thresholds(options: MatchOptions) -> tuple[float, float]:
    if options.rule == "bipartite":
        return math.inf, math.inf
    least = PADDLE_MIN_IOU if options.rule == "per_prediction" else 0.0
    return max(options.threshold, least), options.background_threshold
