"""Losses on the logits of a linear layer, which hold only a tile of those logits at a time.

docs/internals/linear-head.md explains the three schedules, and where their buffers lie.
"""

from tkernels.frames.linear_head.frame import LinearHead
from tkernels.frames.linear_head.layer import Other
from tkernels.frames.linear_head.operators import Limits

__all__ = ["Limits", "LinearHead", "Other"]
