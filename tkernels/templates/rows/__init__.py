"""Losses with one term for each row of logits."""

from tkernels.templates.rows.batch import RowOptions
from tkernels.templates.rows.template import RowLoss
from tkernels.templates.rows.triton_backend import RowSpec

__all__ = ["RowLoss", "RowOptions", "RowSpec"]
