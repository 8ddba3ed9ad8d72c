"""The losses as modules. Options go to the constructor; `normalizer` changes by the step, so goes to the call."""

from tkernels.ops.cross_entropy.modules import CrossEntropyLoss
from tkernels.ops.detection.modules import RetinaNetLoss, SSDLoss
from tkernels.ops.distill.modules import DistillLoss, LinearDistillLoss
from tkernels.ops.gamma.modules import GammaNLLLoss
from tkernels.ops.hinge.modules import HingeLoss
from tkernels.ops.linear_cross_entropy.modules import LinearCrossEntropyLoss
from tkernels.ops.nll.modules import NLLLoss

__all__ = [
    "CrossEntropyLoss",
    "DistillLoss",
    "GammaNLLLoss",
    "HingeLoss",
    "LinearCrossEntropyLoss",
    "LinearDistillLoss",
    "NLLLoss",
    "RetinaNetLoss",
    "SSDLoss",
]

# A pickle then names the public place, which never moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
