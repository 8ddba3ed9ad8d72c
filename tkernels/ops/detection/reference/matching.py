"""Match one image at a time. Unlike the kernels, this reads the offsets on the host."""

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.ops.detection.options import (
    BACKGROUND,
    IGNORED,
    PADDLE_EPSILON,
    PADDLE_MIN_IOU,
    PADDLE_RULES,
    MatchOptions,
)
from tkernels.ops.detection.reference.geometry import pairwise_iou

# IoUs held at once, unless a single box has more.
MAX_PAIRS = 2**20


def match_boxes(boxes: Tensor, offsets: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    matches: Tensor = _as_one_node(boxes, offsets, anchors, *options)
    return matches


@torch.library.custom_op(
    "tkernels::match_boxes_reference",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
    schema="(Tensor boxes, Tensor offsets, Tensor anchors, str rule, Scalar high, Scalar low) -> Tensor",
)
def _as_one_node(boxes: Tensor, offsets: Tensor, anchors: Tensor, rule: str, high: float, low: float) -> Tensor:
    """Its loops depend on values, which torch.compile cannot trace."""
    dtype = acc_dtype(torch.promote_types(boxes.dtype, anchors.dtype))
    options = MatchOptions(rule, high, low)
    matches = anchors.new_empty(anchors.shape[:2], dtype=torch.int32)
    starts = offsets.long().tolist()
    for image, own_anchors in enumerate(anchors if matches.numel() else ()):
        first, end = starts[image : image + 2]
        matches[image] = _match_image(boxes[first:end].to(dtype), own_anchors.to(dtype), options)
    return matches


_as_one_node.register_fake(
    lambda boxes, offsets, anchors, *options: anchors.new_empty(anchors.shape[:2], dtype=torch.int32)
)


def _match_image(boxes: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    paddle = options.rule in PADDLE_RULES
    best = torch.full_like(anchors[:, 0], -1)
    best_box, claim = (torch.full_like(best, BACKGROUND, dtype=torch.long) for _ in range(2))
    favourites = []
    step = max(MAX_PAIRS // len(anchors), 1)
    for first in range(0, len(boxes), step):
        iou = pairwise_iou(boxes[first : first + step], anchors, PADDLE_EPSILON if paddle else 0.0)
        top, top_box = iou.max(0)
        best_box, best = torch.where(top > best, first + top_box, best_box), best.maximum(top)
        peak, favourite = iou.max(1)
        box = torch.where(peak > 0, torch.arange(first, first + len(iou), device=iou.device), BACKGROUND)
        if options.rule == "low_quality":
            claim = claim.maximum(torch.where(iou == peak[:, None], box[:, None], BACKGROUND).amax(0))
        elif options.rule == "ssd":
            claim = claim.scatter_reduce(0, favourite, box, "amax")
        elif paddle:
            favourites += torch.where(peak >= PADDLE_MIN_IOU, favourite, BACKGROUND).tolist()

    matches = torch.full_like(claim, BACKGROUND)
    if options.rule != "bipartite":
        threshold = max(options.threshold, PADDLE_MIN_IOU) if paddle else options.threshold
        matches = torch.where(best >= options.background_threshold, IGNORED, matches)
        matches = torch.where(best >= threshold, best_box, matches)
    if paddle:
        claim = _pair_greedily(boxes, anchors, favourites, best_box)
    return torch.where(claim >= 0, best_box if options.rule == "low_quality" else claim, matches)


def _pair_greedily(boxes: Tensor, anchors: Tensor, favourites: list[int], best_box: Tensor) -> Tensor:
    """Each anchor's box, if pairs are made by highest IoU, then lowest anchor, then lowest box.

    A box and an anchor that are each other's best pair off, whatever the others do. Going from a box to its best
    anchor and on to that anchor's best box leads to such a pair. Each box joins that chain once and leaves it once,
    so there are at most four searches for each, however many boxes want the same anchors.
    """
    claim = torch.full_like(best_box, BACKGROUND)
    waiting = torch.ones_like(boxes[:, 0], dtype=torch.bool)

    def best_free_anchor(box: int) -> int:
        if favourites[box] >= 0 and claim[favourites[box]] >= 0:
            iou = pairwise_iou(boxes[box : box + 1], anchors, PADDLE_EPSILON)[0]
            peak, anchor = torch.where(claim < 0, iou, 0.0).max(0)
            favourites[box] = int(anchor) if peak >= PADDLE_MIN_IOU else BACKGROUND
        return favourites[box]

    def best_waiting_box(anchor: int) -> int:
        if not waiting[int(best_box[anchor])]:
            iou = pairwise_iou(boxes, anchors[anchor : anchor + 1], PADDLE_EPSILON)[:, 0]
            return int(torch.where(waiting, iou, 0.0).argmax())
        return int(best_box[anchor])

    for start in range(len(boxes)):
        chain = [start] if waiting[start] else []
        while chain:
            anchor = best_free_anchor(chain[-1])
            if anchor < 0:
                chain.pop()
            elif (rival := best_waiting_box(anchor)) != chain[-1]:
                chain.append(rival)
            else:
                claim[anchor], waiting[rival] = chain.pop(), False
    return claim
