"""What takes the place of TRL's two fused heads, and the calls that must go back to them."""

import inspect
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

import tkernels as tk
from tkernels.integrations.language import IGNORE_INDEX, ObjectiveError

# The statistic behind each of TRL's optional outputs, in the order in which it returns them.
_STATS = {"entropy": "entropy", "log_sum_sq_probs": "log_sum_squares", "mean_logits": "mean_logit", "is_top1": "argmax"}
_MAX_LABELS = 1024


class Replacement:
    """Takes the place of the attribute `name` of TRL's module `module`."""

    module: ClassVar[str]
    name: ClassVar[str]

    def __init__(self, stock: Any, memory_budget: int | None) -> None:
        self.stock = stock
        self.memory_budget = memory_budget
        self.has_trained = False
        self._reasons_given: set[str] = set()

    def fits_stock(self) -> bool:
        """Whether TRL's function has the parameters that this one was written for."""
        raise NotImplementedError

    def begin(self, config: Any) -> None:
        """A trainer with this configuration starts to train."""
        self.has_trained = False

    def note_call(self) -> None:
        if torch.is_grad_enabled():
            self.has_trained = True

    def warn_once(self, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            warnings.warn(f"tkernels saves nothing here, and leaves the head to TRL: {reason}", stacklevel=1)


class LogProbs(Replacement):
    """The head of SFT, DPO, KTO, GRPO and RLOO: log-probabilities and statistics for each token."""

    module = "trl.trainer.utils"
    name = "_ChunkedLogProbFunction"
    has_entropy_bonus = False
    # Set while a patched SFTTrainer computes its loss, which is minus the mean of what this head gives.
    label_smoothing = 0.0

    def begin(self, config: Any) -> None:
        super().begin(config)
        self.has_entropy_bonus = any(getattr(config, name, False) for name in ("entropy_coef", "use_adaptive_entropy"))

    def fits_stock(self) -> bool:
        if not hasattr(self.stock, "forward"):
            return False
        theirs = inspect.signature(self.stock.forward).parameters
        ours = inspect.signature(self.apply).parameters
        return _are_the_same(list(theirs)[1:], list(ours)) and theirs["outputs"].default == ours["outputs"].default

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
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        self.note_call()
        if reason := _obstacle_in(hidden, weight, bias) or _obstacle_in_ids(support_ids, score_ids):
            if self.label_smoothing:
                raise ObjectiveError(reason)
            self.warn_once(reason)
            options = (temperature, chunk_size, final_logit_softcapping, logit_scale, outputs, support_ids, score_ids)
            return tuple(self.stock.apply(hidden, weight, bias, targets, *options, *_if_given(vocab_size).values()))
        weight, bias = _unpadded(weight, bias, vocab_size)
        shared: dict[str, Any] = {
            "linear_bias": bias,
            "stats": tuple(stat for output, stat in _STATS.items() if output in outputs),
            "ignore_index": IGNORE_INDEX,
            "logit_scale": logit_scale,
            "softcap": final_logit_softcapping,
            "memory_budget": self.memory_budget,
        }
        scores = None
        if self.label_smoothing:
            # SFT has no temperature and no score ids, and only logs the statistics.
            losses, stats = tk.linear_cross_entropy(
                hidden, weight, targets, reduction="none", label_smoothing=self.label_smoothing, **shared
            )
            log_probs = -losses
        else:
            labels = targets
            if score_ids is not None:
                labels = torch.cat([targets[:, None], score_ids.masked_fill(score_ids < 0, IGNORE_INDEX)], dim=1)
            # A compiled graph sends zeros back through an entropy that is only logged.
            uses_entropy = "entropy" in outputs and (self.has_entropy_bonus or torch.compiler.is_compiling())
            used_in_loss = ("log_prob", "entropy") if uses_entropy else ("log_prob",)
            stats = tk.linear_token_stats(
                hidden, weight, labels, used_in_loss=used_in_loss, temperature=temperature, **shared
            )
            assert stats.log_prob is not None
            log_probs = stats.log_prob
            if score_ids is not None:
                scores = log_probs[:, 1:]
                log_probs = log_probs[:, 0]
        is_top1 = None if stats.argmax is None else stats.argmax == targets
        return log_probs, stats.entropy, stats.log_sum_squares, stats.mean_logit, is_top1, scores


class Divergence(Replacement):
    """The loss of DistillationTrainer."""

    module = "trl.trainer.distillation_trainer"
    name = "_chunked_divergence_loss"

    def fits_stock(self) -> bool:
        theirs = inspect.signature(self.stock).parameters if callable(self.stock) else ()
        return _are_the_same(list(theirs), list(inspect.signature(self).parameters))

    def __call__(
        self,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | int | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.note_call()
        hidden, weight, bias = _gathered(student_hidden_states, student_lm_head_weight, student_lm_head_bias)
        with torch.no_grad():
            teacher = _gathered(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
        teacher_hidden, teacher_weight, teacher_bias = teacher
        if reason := _obstacle_in(hidden, weight, bias) or _obstacle_in(*teacher):
            self.warn_once(reason)
            loss, entropy, count = self.stock(
                hidden,
                teacher_hidden,
                weight,
                teacher_weight,
                completion_mask,
                beta,
                num_items_in_batch=num_items_in_batch,
                student_lm_head_bias=bias,
                teacher_lm_head_bias=teacher_bias,
                student_logit_scale=student_logit_scale,
                teacher_logit_scale=teacher_logit_scale,
                student_final_logit_softcapping=student_final_logit_softcapping,
                teacher_final_logit_softcapping=teacher_final_logit_softcapping,
                temperature=temperature,
                **_if_given(vocab_size),
            )
            return loss, entropy, count
        weight, bias = _unpadded(weight, bias, vocab_size)
        teacher_weight, teacher_bias = _unpadded(teacher_weight, teacher_bias, vocab_size)
        counts = completion_mask.reshape(hidden.shape[:-1]) != 0
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(hidden.device)
        loss, stats = tk.linear_distill_loss(
            hidden,
            weight,
            tk.LinearTeacher(
                teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_final_logit_softcapping
            ),
            torch.where(counts, 0, IGNORE_INDEX),
            linear_bias=bias,
            divergence="kl" if beta == 0 else "reverse_kl" if beta == 1 else "jsd",
            beta=None if beta in (0, 1) else beta,
            temperature=temperature,
            stats=("entropy",),
            ignore_index=IGNORE_INDEX,
            logit_scale=student_logit_scale,
            softcap=student_final_logit_softcapping,
            normalizer=num_items_in_batch,
            memory_budget=self.memory_budget,
            # This waits for the device, as TRL's own function does to drop the same tokens.
            skip_ignored=True,
        )
        assert stats.entropy is not None
        return loss, stats.entropy.sum(), counts.sum()


def _are_the_same(theirs: list[str], ours: list[str]) -> bool:
    """Before TRL 1.21, both functions lack their last parameter, `vocab_size`."""
    return theirs in (ours, ours[:-1])


def _if_given(vocab_size: int | None) -> dict[str, int]:
    return {} if vocab_size is None else {"vocab_size": vocab_size}


def _unpadded(weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> tuple[Tensor, Tensor | None]:
    # Even a slice of every row would have its gradient copied into one of the whole head.
    if vocab_size in (None, len(weight)):
        return weight, bias
    return weight[:vocab_size], None if bias is None else bias[:vocab_size]


def _obstacle_in(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why our ops cannot take this head, if they cannot."""
    if hasattr(weight, "ds_id"):
        return "DeepSpeed's ZeRO-3 frees the head's weight before the backward pass"
    types = {tensor.dtype for tensor in (hidden, weight, bias) if tensor is not None}
    if len(types) > 1 and not torch.is_autocast_enabled(hidden.device.type):
        return f"the hidden states and the head mix {' and '.join(sorted(map(str, types)))} outside autocast"
    return None


def _obstacle_in_ids(support_ids: Tensor | None, score_ids: Tensor | None) -> str | None:
    if support_ids is not None:
        return "support_ids ask for a softmax over a part of the vocabulary"
    if score_ids is not None and score_ids.shape[-1] >= _MAX_LABELS:
        return f"there are more than {_MAX_LABELS - 1} score_ids a token"
    return None


def _gathered(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """A head that FSDP2 shards as its own unit is never called, so it arrives in shards of the master copy's type."""

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # Each rank has a batch of its own. By default a shard would get the gradient of its own rank's alone.
        return tensor.full_tensor(grad_placements=[Partial("avg") for _ in tensor.placements]).to(hidden.dtype)

    return hidden, whole(weight), None if bias is None else whole(bias)
