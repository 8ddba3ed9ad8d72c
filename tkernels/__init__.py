"""Fused Triton kernels for PyTorch training losses."""

import inspect
import sys

from tkernels import _migrations, custom, distributed, fused, nn
from tkernels._settings import configure
from tkernels._version import __version__ as __version__
from tkernels.host import operator as _operator
from tkernels.integrations.dispatch import patch, unpatch
from tkernels.ops.box_iou.api import box_iou_loss
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.cross_entropy.linear import linear_cross_entropy
from tkernels.ops.detection.api import match_boxes, retinanet_loss, ssd_loss
from tkernels.ops.detr.api import detr_loss, linear_assignment, match_queries
from tkernels.ops.distill.api import distill_loss, linear_distill_loss
from tkernels.ops.gamma.api import gamma_nll_loss, gammainc, gammaincc, log_gammainc, log_gammaincc
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.mean.api import mean
from tkernels.ops.multi_margin.api import multi_margin_loss
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.sigmoid.api import binary_cross_entropy_with_logits, sigmoid_focal_loss
from tkernels.ops.target_assign.api import target_assign
from tkernels.ops.token_stats.api import linear_token_stats, token_stats
from tkernels.records import GroundTruth, LinearTeacher, TokenStats, TopKTeacher

__all__ = [
    "GroundTruth",
    "LinearTeacher",
    "TokenStats",
    "TopKTeacher",
    "binary_cross_entropy_with_logits",
    "box_iou_loss",
    "configure",
    "cross_entropy",
    "custom",
    "detr_loss",
    "distill_loss",
    "distributed",
    "fused",
    "gamma_nll_loss",
    "gammainc",
    "gammaincc",
    "hinge_loss",
    "linear_assignment",
    "linear_cross_entropy",
    "linear_distill_loss",
    "linear_token_stats",
    "log_gammainc",
    "log_gammaincc",
    "match_boxes",
    "match_queries",
    "mean",
    "multi_margin_loss",
    "nll_loss",
    "nn",
    "patch",
    "retinanet_loss",
    "sigmoid_focal_loss",
    "ssd_loss",
    "target_assign",
    "token_stats",
    "unpatch",
]


def _tune_at_first_use(call: _operator.Call) -> None:
    from tkernels.tuning.first_use import tune_missing

    tune_missing(call)


_operator.Operator.tuner = _tune_at_first_use
_migrations.install()

# A pickle of a function then names its public place, which never moves.
for _home in (sys.modules[__name__], fused):
    for _name in _home.__all__:
        if inspect.isfunction(_function := getattr(_home, _name)):
            _function.__module__ = _home.__name__
            _function.__qualname__ = _name
