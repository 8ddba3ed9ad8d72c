"""The loss of DistillationTrainer."""

import inspect

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

import tkernels as tk
from tkernels.integrations.trl.replacement import IGNORE_INDEX, Replacement, obstacle_in


class Divergence(Replacement):
    module = "trl.trainer.distillation_trainer"
    name = "_chunked_divergence_loss"

    def fits_stock(self) -> bool:
        theirs = inspect.signature(self.stock).parameters if callable(self.stock) else ()
        return list(theirs) == list(inspect.signature(self).parameters)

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
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.note_call()
        hidden, weight, bias = _gathered(student_hidden_states, student_lm_head_weight, student_lm_head_bias)
        with torch.no_grad():
            teacher = _gathered(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
        if reason := obstacle_in(hidden, weight, bias) or obstacle_in(*teacher):
            self.warn_once(reason)
            loss, entropy, count = self.stock(
                *(hidden, teacher[0], weight, teacher[1], completion_mask, beta, num_items_in_batch, bias, teacher[2]),
                *(student_logit_scale, teacher_logit_scale),
                *(student_final_logit_softcapping, teacher_final_logit_softcapping, temperature),
            )
            return loss, entropy, count
        counts = completion_mask.reshape(hidden.shape[:-1]) != 0
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(hidden.device)
        loss, stats = tk.linear_distill_loss(
            hidden,
            weight,
            tk.LinearTeacher(*teacher, teacher_logit_scale, teacher_final_logit_softcapping),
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


def _gathered(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """A head that FSDP2 shards as its own unit is never called, so it arrives in shards of the master copy's type."""

    def whole(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        # Each rank has a batch of its own. By default a shard would get the gradient of its own rank's alone.
        return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim).to(hidden.dtype)

    return hidden, whole(weight), None if bias is None else whole(bias)
