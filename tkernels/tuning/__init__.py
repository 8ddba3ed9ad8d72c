"""Find the fastest configuration of each kernel on this GPU, and keep it. docs/tuning.md is the guide."""

from tkernels.tuning.api import tune

__all__ = ["tune"]
