"""Train a language model of transformers through `linear_cross_entropy`, without building its logits."""

from tkernels.integrations.transformers.api import Fusion, patch, unpatch

__all__ = ["Fusion", "patch", "unpatch"]
