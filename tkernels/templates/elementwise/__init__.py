"""Losses with one term for each element of the input."""

from tkernels.templates.elementwise.batch import TargetRule
from tkernels.templates.elementwise.template import Elementwise

__all__ = ["Elementwise", "TargetRule"]
