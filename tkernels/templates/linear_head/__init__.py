"""Losses on the logits of a linear layer, which hold only a tile of those logits at a time.

docs/internals/linear-head.md explains the three schedules, and where their buffers lie.
"""

from tkernels.templates.linear_head.layer import Teacher
from tkernels.templates.linear_head.template import Limits, LinearHead, Request

__all__ = ["Limits", "LinearHead", "Request", "Teacher"]
