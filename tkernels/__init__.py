"""Fused Triton kernels for PyTorch training losses."""

from tkernels import distributed, fused, nn
from tkernels._settings import configure
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.detection.api import match_boxes, retinanet_loss, ssd_loss
from tkernels.ops.detection.truth import GroundTruth
from tkernels.ops.gamma.api import gamma_nll_loss, gammainc, gammaincc, log_gammainc, log_gammaincc
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.linear_cross_entropy.api import linear_cross_entropy
from tkernels.ops.mean.api import mean
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.target_assign.api import target_assign

__version__ = "0.1.0"
__all__ = [
    "GroundTruth",
    "configure",
    "cross_entropy",
    "distributed",
    "fused",
    "gamma_nll_loss",
    "gammainc",
    "gammaincc",
    "hinge_loss",
    "linear_cross_entropy",
    "log_gammainc",
    "log_gammaincc",
    "match_boxes",
    "mean",
    "nll_loss",
    "nn",
    "retinanet_loss",
    "ssd_loss",
    "target_assign",
]
