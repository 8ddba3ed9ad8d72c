"""Losses on the logits of a linear layer, which hold only some of those logits at a time."""

from tkernels.frames.linear_head.chunked import Other
from tkernels.frames.linear_head.frame import Limits, LinearHead, OneSweep

__all__ = ["Limits", "LinearHead", "OneSweep", "Other"]
