"""Losses on the logits of a linear layer, which hold only some of those logits at a time."""

from tkernels.frames.linear_head.frame import LinearHead, OneSweep

__all__ = ["LinearHead", "OneSweep"]
