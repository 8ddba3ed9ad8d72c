"""Losses with one term for each element of the input."""

from tkernels.frames.elementwise.declaration import TargetRule
from tkernels.frames.elementwise.frame import Elementwise

__all__ = ["Elementwise", "TargetRule"]
