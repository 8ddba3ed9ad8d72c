"""The head of SFT, DPO, KTO, GRPO and RLOO: log-probabilities and statistics for each token."""

import inspect
from typing import Any

import torch
from torch import Tensor

import tkernels as tk
from tkernels.integrations.trl.replacement import IGNORE_INDEX, Replacement, obstacle_in

# The statistic behind each of TRL's optional outputs, in the order in which it returns them.
_STATS = {"entropy": "entropy", "log_sum_sq_probs": "log_sum_squares", "mean_logits": "mean_logit", "is_top1": "argmax"}
_MOST_LABELS = 1024


class LogProbs(Replacement):
    module = "trl.trainer.utils"
    name = "_ChunkedLogProbFunction"
    has_entropy_bonus = False

    def begin(self, config: Any) -> None:
        super().begin(config)
        self.has_entropy_bonus = any(getattr(config, name, False) for name in ("entropy_coef", "use_adaptive_entropy"))

    def fits_stock(self) -> bool:
        if not hasattr(self.stock, "forward"):
            return False
        theirs, ours = inspect.signature(self.stock.forward).parameters, inspect.signature(self.apply).parameters
        return list(theirs)[1:] == list(ours) and theirs["outputs"].default == ours["outputs"].default

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = tuple(_STATS),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        self.note_call()
        if reason := obstacle_in(hidden, weight, bias) or _obstacle_in_ids(support_ids, score_ids):
            self.warn_once(reason)
            options = (temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, support_ids, score_ids)
            return tuple(self.stock.apply(hidden, weight, bias, targets, *options))
        labels = targets
        if score_ids is not None:
            labels = torch.cat([targets[:, None], score_ids.masked_fill(score_ids < 0, IGNORE_INDEX)], dim=1)
        # A compiled graph sends zeros back through an entropy that is only logged.
        uses_entropy = "entropy" in outputs and (self.has_entropy_bonus or torch.compiler.is_compiling())
        stats = tk.linear_token_stats(
            hidden,
            weight,
            labels,
            linear_bias=bias,
            stats=tuple(stat for output, stat in _STATS.items() if output in outputs),
            used_in_loss=("log_prob", "entropy") if uses_entropy else ("log_prob",),
            ignore_index=IGNORE_INDEX,
            logit_scale=logit_scale,
            softcap=final_logit_softcapping,
            temperature=temperature,
            memory_budget=self.memory_budget,
        )
        assert stats.log_prob is not None
        log_probs, scores = (
            (stats.log_prob, None) if score_ids is None else (stats.log_prob[:, 0], stats.log_prob[:, 1:])
        )
        is_top1 = None if stats.argmax is None else stats.argmax == targets
        return log_probs, stats.entropy, stats.log_sum_squares, stats.mean_logit, is_top1, scores


def _obstacle_in_ids(support_ids: Tensor | None, score_ids: Tensor | None) -> str | None:
    if support_ids is not None:
        return "support_ids ask for a softmax over a part of the vocabulary"
    if score_ids is not None and score_ids.shape[-1] >= _MOST_LABELS:
        return f"there are more than {_MOST_LABELS - 1} score_ids a token"
    return None
