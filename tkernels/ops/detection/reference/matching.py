"""Match one image at a time. Unlike the kernels, this reads the offsets on the host."""

import heapq

import torch
from torch import Tensor

from tkernels.ops.arguments import wide
from tkernels.ops.detection.options import (
    BACKGROUND,
    IGNORED,
    PADDLE_EPSILON,
    PADDLE_LEAST_IOU,
    PADDLE_RULES,
    SPOILED,
    MatchOptions,
)
from tkernels.ops.detection.reference.geometry import is_box, pairwise_iou

# IoUs held at once, unless a single box has more.
MOST_PAIRS = 2**20


def match_boxes(boxes: Tensor, offsets: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    matches: Tensor = _as_one_node(boxes, offsets, anchors, *options)
    return matches


@torch.library.custom_op("tkernels::match_boxes_reference", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _as_one_node(
    boxes: Tensor, offsets: Tensor, anchors: Tensor, rule: str, threshold: float, background_threshold: float
) -> Tensor:
    """Its loops depend on values, which torch.compile cannot trace."""
    dtype = wide(torch.promote_types(boxes.dtype, anchors.dtype))
    options = MatchOptions(rule, threshold, background_threshold)
    matches = anchors.new_full(anchors.shape[:2], SPOILED, dtype=torch.int32)
    starts = offsets.long().tolist()
    for image, own_anchors in enumerate(anchors if matches.numel() else ()):
        first, end = starts[image : image + 2]
        if 0 <= first <= end <= len(boxes) and _is_exclusive(starts, image):
            matches[image] = _match_image(boxes[first:end].to(dtype), own_anchors.to(dtype), options)
    return matches


_as_one_node.register_fake(
    lambda boxes, offsets, anchors, *options: anchors.new_empty(anchors.shape[:2], dtype=torch.int32)
)


def _is_exclusive(starts: list[int], image: int) -> bool:
    """The twin of the kernels' `exclusive_span`."""
    images = len(starts) - 1
    groups = [(image & -(1 << bit), 1 << bit) for bit in range(images.bit_length() + 1)]
    first, end = starts[image : image + 2]
    return all(starts[start] <= first and end <= starts[min(start + size, images)] for start, size in groups)


def _match_image(boxes: Tensor, anchors: Tensor, options: MatchOptions) -> Tensor:
    good = is_box(anchors) & is_box(boxes).all()
    anchors = torch.where(good[:, None], anchors, 0.0)
    paddle = options.rule in PADDLE_RULES
    best = torch.full_like(anchors[:, 0], -1)
    best_box, claim = (torch.full_like(best, BACKGROUND, dtype=torch.long) for _ in range(2))
    peaks, favourites = [], []
    step = max(MOST_PAIRS // len(anchors), 1)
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
            peaks += peak.tolist()
            favourites += favourite.tolist()

    matches = torch.full_like(claim, BACKGROUND)
    if options.rule != "bipartite":
        threshold = max(options.threshold, PADDLE_LEAST_IOU) if paddle else options.threshold
        matches = torch.where(best >= options.background_threshold, IGNORED, matches)
        matches = torch.where(best >= threshold, best_box, matches)
    if paddle:
        claim = _pair_greedily(boxes, anchors, peaks, favourites, claim)
    matches = torch.where(claim >= 0, best_box if options.rule == "low_quality" else claim, matches)
    return torch.where(good, matches, SPOILED)


def _pair_greedily(boxes: Tensor, anchors: Tensor, peaks: list[float], favourites: list[int], claim: Tensor) -> Tensor:
    """Serve the boxes by highest IoU, lowest anchor, lowest box. One whose anchor has gone looks for another."""
    queue = [(-peak, anchor, box) for box, (peak, anchor) in enumerate(zip(peaks, favourites, strict=True))]
    heapq.heapify(queue)
    least = torch.tensor(PADDLE_LEAST_IOU, dtype=boxes.dtype, device="cpu").item()
    taken = set()
    while queue and -queue[0][0] >= least:
        _, anchor, box = heapq.heappop(queue)
        if anchor in taken:
            iou = pairwise_iou(boxes[box : box + 1], anchors, PADDLE_EPSILON)[0]
            peak, favourite = torch.where(claim < 0, iou, 0.0).max(0)
            heapq.heappush(queue, (-peak.item(), int(favourite), box))
        else:
            taken.add(anchor)
            claim[anchor] = box
    return claim
