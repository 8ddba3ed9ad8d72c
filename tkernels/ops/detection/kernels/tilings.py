"""Tilings for the detection kernels. They are reasoned from the hardware, not tuned on it.

Every problem's shape starts with (images, anchors).
"""

from functools import partial

import torch

from tkernels._triton import triton
from tkernels.launcher.kernel import Tiling
from tkernels.launcher.plan import Gpu, Grid, Problem, ceil_div, clamp
from tkernels.launcher.tilings import PROGRAMS_PER_MULTIPROCESSOR, config

MAX_PARTS = 32


def _needs_wide_registers(problem: Problem) -> bool:
    """Whether values or positions take two registers each."""
    return problem.dtype == torch.float64 or problem.shape[1] >= 2**31


def _tiles_of_each_image(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    """One axis for both, since only the first may pass 65535."""
    images, anchors = problem.shape[:2]
    return (images * ceil_div(anchors, config.kwargs["ANCHORS"]),)


def _each_image(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    return (problem.shape[0],)


def _iou_tile(anchors: int, problem: Problem, gpu: Gpu) -> triton.Config:
    """Few boxes to a tile: most images have under ten, and the rest of a tile is wasted.

    ptxas spills a few registers if that fits one more block on a multiprocessor. Each kernel's count of `anchors`
    keeps it clear of such a threshold.
    """
    return config(8, BOXES=4, ANCHORS=256 if _needs_wide_registers(problem) else anchors)


def _box_search_grid(problem: Problem, config: triton.Config, gpu: Gpu) -> Grid:
    """Share out the anchors and then the boxes, until the GPU is full."""
    images, anchors, boxes = problem.shape
    wanted = ceil_div(PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, max(images, 1))
    parts = clamp(ceil_div(anchors, config.kwargs["ANCHORS"]), 1, min(wanted, MAX_PARTS))
    return images, parts, clamp(ceil_div(boxes, config.kwargs["BOXES"]), 1, ceil_div(wanted, parts))


def _class_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """Narrow tiles, several to a row, so that 80, 81 or 91 classes leave few lanes idle."""
    classes = problem.shape[2]
    if _needs_wide_registers(problem):
        return config(8, ANCHORS=64, CLASSES=16)
    if classes <= 8:
        return config(8, ANCHORS=256, CLASSES=4)
    if classes > 256:
        return config(4, ANCHORS=32, CLASSES=64)
    # With sixteen logits to a thread, the focal loss spills on Triton 3.6.
    return config(8, ANCHORS=128, CLASSES=16)


def _mining_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """A lone program waits on each load, so it takes large tiles. With 16 warps, 1024 anchors spill on Triton 3.9."""
    return (
        config(16, ANCHORS=512)
        if _needs_wide_registers(problem) or problem.shape[1] <= 512
        else config(8, ANCHORS=1024)
    )


_IOU_TILES = [
    config(warps, BOXES=boxes, ANCHORS=anchors)
    for warps, boxes, anchors in ((4, 8, 256), (8, 4, 256), (8, 4, 512), (8, 4, 1024))
]

# The third size is the boxes of an average image.
BOX_SEARCH = Tiling(_IOU_TILES, partial(_iou_tile, 512), _box_search_grid)
ANCHOR_SEARCH = Tiling(_IOU_TILES, partial(_iou_tile, 1024), _tiles_of_each_image)
GREEDY = Tiling(
    [config(4, BOXES=32, ANCHORS=512), config(8, BOXES=64, ANCHORS=1024)],
    lambda problem, gpu: config(8, BOXES=64, ANCHORS=1024),
    _each_image,
)

REGRESSION = Tiling(
    [config(4, ANCHORS=256), config(8, ANCHORS=256)],
    lambda problem, gpu: config(8, ANCHORS=256),
    _tiles_of_each_image,
)

# The third size is the classes.
CLASSIFICATION = Tiling(
    [
        config(warps, ANCHORS=anchors, CLASSES=classes)
        for warps, anchors, classes in ((8, 256, 4), (8, 64, 16), (4, 128, 16), (8, 128, 16), (4, 64, 32), (4, 32, 64))
    ],
    _class_tile,
    _tiles_of_each_image,
)

MINING = Tiling(
    [config(16, ANCHORS=512), config(8, ANCHORS=1024), config(16, ANCHORS=1024)],
    _mining_tile,
    _each_image,
)


def _totals_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """Eight kilobytes, as more would spill."""
    parts = 64 if problem.shape[1] <= 128 else 256
    return config(8, IMAGES=8192 // problem.dtype.itemsize // parts, PARTS=parts)


# The second size is the partial sums of an image.
TOTALS = Tiling(
    [config(8, IMAGES=lanes // parts, PARTS=parts) for lanes in (1024, 2048) for parts in (64, 256)],
    _totals_tile,
    lambda problem, config, gpu: (1,),
)
