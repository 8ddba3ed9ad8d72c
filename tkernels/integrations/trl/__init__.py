"""Run the heads of TRL's trainers through `linear_token_stats` and `linear_distill_loss`."""

from tkernels.integrations.trl.api import patch, unpatch

__all__ = ["patch", "unpatch"]
