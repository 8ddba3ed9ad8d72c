"""Fused Triton kernels for PyTorch training losses."""

from tkernels import fused, nn
from tkernels._settings import configure
from tkernels.ops.hinge.api import hinge_loss
from tkernels.ops.mean.api import mean
from tkernels.ops.nll.api import nll_loss
from tkernels.ops.target_assign.api import target_assign

__version__ = "0.1.0"
__all__ = ["configure", "fused", "hinge_loss", "mean", "nll_loss", "nn", "target_assign"]
