"""Losses with one term for each row of logits."""

from tkernels.frames.rows.batch import Settings
from tkernels.frames.rows.declaration import RowFormula
from tkernels.frames.rows.frame import RowLoss

__all__ = ["RowFormula", "RowLoss", "Settings"]
