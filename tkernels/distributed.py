"""Losses whose classes are split over the ranks of a process group.

Every rank passes the same rows, global labels and options, with its own slice of the classes, and gets the whole
loss. Slices may be uneven. Ranks exchange a few numbers for each row, and never logits.
"""

from tkernels.ops.sharded.api import cross_entropy, linear_cross_entropy, linear_token_stats

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_token_stats"]
