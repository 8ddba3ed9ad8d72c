"""Find the fastest configuration of each kernel on this GPU, and keep it. docs/tuning.md is the guide."""

from tkernels.tuning.api import tune
from tkernels.tuning.recorder import recording

__all__ = ["recording", "tune"]
