import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.box_iou.api import KINDS
from tkernels.records import GroundTruth

BACKGROUND = -1
IGNORED = -2

# No coordinate in fractions of an image is beyond the first, though an anchor may hang over the edge. A length in
# pixels soon reaches the second, and one does among the first anchors.
MAX_FRACTION = 2.0
MIN_PIXELS = 8.0
SAMPLED_ANCHORS = 256

RULES = ("threshold", "low_quality", "ssd", "bipartite", "per_prediction")
PADDLE_RULES = ("bipartite", "per_prediction")
# Paddle adds the first to every union, and pairs nothing whose IoU is under the second.
PADDLE_EPSILON = 1e-10
PADDLE_MIN_IOU = 1e-6

BOX_LOSSES = ("l1", "smooth_l1", *KINDS)
# torchvision's cap on the logarithm of a decoded size over its anchor's, and what it adds to an overlap's divisors.
MAX_GROWTH = math.log(1000 / 16)
OVERLAP_EPSILON = 1e-7


class Batch(NamedTuple):
    """The tensors of a loss."""

    logits: Tensor  # [N, M, C]
    deltas: Tensor  # [N, M, 4]
    matches: Tensor  # [N, M]
    truth: GroundTruth
    anchors: Tensor  # [N, M, 4]


class MatchOptions(NamedTuple):
    rule: str
    threshold: float
    background_threshold: float


class BoxWeights(NamedTuple):
    x_weight: float
    y_weight: float
    width_weight: float
    height_weight: float


class BoxOptions(NamedTuple):
    loss: str
    weights: BoxWeights


class SSDOptions(NamedTuple):
    negative_ratio: float
    ceil_mode: bool
    min_negatives: int
    background: int
    box: BoxOptions
    reduction: str


class RetinaNetOptions(NamedTuple):
    alpha: float
    gamma: float
    box: BoxOptions
    reduction: str


def loss_dtype(logits: Tensor, box_predictions: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (logits.dtype, box_predictions.dtype) else torch.float32
