"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

from tkernels.ops.box_iou.modules import BoxIoULoss
from tkernels.ops.cross_entropy.modules import CrossEntropyLoss
from tkernels.ops.detection.modules import RetinaNetLoss, SSDLoss
from tkernels.ops.distill.modules import DistillLoss, LinearDistillLoss
from tkernels.ops.gamma.modules import GammaNLLLoss
from tkernels.ops.hinge.modules import HingeLoss
from tkernels.ops.linear_cross_entropy.modules import LinearCrossEntropyLoss
from tkernels.ops.multi_margin.modules import MultiMarginLoss
from tkernels.ops.nll.modules import NLLLoss
from tkernels.ops.sigmoid.modules import BCEWithLogitsLoss, SigmoidFocalLoss

__all__ = [
    "BCEWithLogitsLoss",
    "BoxIoULoss",
    "CrossEntropyLoss",
    "DistillLoss",
    "GammaNLLLoss",
    "HingeLoss",
    "LinearCrossEntropyLoss",
    "LinearDistillLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "RetinaNetLoss",
    "SSDLoss",
    "SigmoidFocalLoss",
]

# A pickle then names the public place, which never moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
