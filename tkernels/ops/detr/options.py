from typing import NamedTuple

from torch import Tensor

from tkernels.records import GroundTruth

# The match of each query of a problem whose costs hold NaN or -inf.
FAILED = 2**31 - 1
# The solver keeps a few numbers for each query in the registers of one program.
MAX_QUERIES = 4096
# A match is an int32, and the solver counts a little past an image's last box.
MAX_BOXES = 2**30

# What DETR's matchers add to a probability before they take its logarithm.
LOG_EPSILON = 1e-8
# Added to a union, this makes 0 / 0 an IoU of 0, and is lost in the rounding of any real area.
AREA_EPSILON = 2.0**-100
# How many of a problem's first queries show whether the predictions are in fractions of the image.
SAMPLED_QUERIES = 32


class Batch(NamedTuple):
    """The tensors of a loss. The leading axes are layers or groups."""

    logits: Tensor  # [..., N, Q, C]
    pred_boxes: Tensor  # [..., N, Q, 4]
    matches: Tensor  # [..., N, Q]
    truth: GroundTruth


class CostOptions(NamedTuple):
    box_format: str
    class_cost: str
    class_weight: float
    l1_weight: float
    giou_weight: float
    alpha: float
    gamma: float


class DETROptions(NamedTuple):
    box_format: str
    class_loss: str
    alpha: float
    gamma: float
    background_weight: float
