"""DPO, KTO and GRPO as a few lines of torch over `linear_token_stats`, each beside the same lines over whole logits.

The model is a stand-in: random hidden states, and a head with GPT-2's vocabulary.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import tkernels as tk

SEQUENCES, LENGTH, PROMPT, HIDDEN, CLASSES = 8, 24, 6, 64, 50257
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BETA, CLIP, ENTROPY_BONUS = 0.1, 0.2, 0.01


def dpo(policy: tk.TokenStats, reference: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """The first half of the sequences are chosen, and the second half rejected."""
    chosen, rejected = (policy.log_prob - reference).sum(-1).chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def kto(policy: tk.TokenStats, reference: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """A sequence with a positive reward is desirable. The batch's own mean stands in for the KL estimate."""
    log_ratios = (policy.log_prob - reference).sum(-1)
    baseline = log_ratios.detach().mean().clamp(min=0)
    return 1 - torch.sigmoid(BETA * rewards.sign() * (log_ratios - baseline)).mean()


def grpo(policy: tk.TokenStats, reference: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """The sequences are one group, sampled from the reference."""
    advantages = ((rewards - rewards.mean()) / rewards.std())[:, None]
    ratios = (policy.log_prob - reference).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains + ENTROPY_BONUS * policy.entropy) * mask).sum() / mask.sum()


def fused(hidden: Tensor, head: Tensor, labels: Tensor) -> tk.TokenStats:
    return tk.linear_token_stats(hidden, head, labels, stats=["entropy"], memory_budget=2**23)


def unfused(hidden: Tensor, head: Tensor, labels: Tensor) -> tk.TokenStats:
    log_p, mask = (hidden @ head.T).log_softmax(-1), labels != -100
    log_prob = log_p.gather(-1, (labels * mask)[..., None])[..., 0]
    return tk.TokenStats(log_prob * mask, -(log_p.exp() * log_p).sum(-1) * mask)


def main() -> None:
    torch.manual_seed(0)
    hidden = torch.randn(SEQUENCES, LENGTH, HIDDEN, device=DEVICE, requires_grad=True)
    reference_head = torch.randn(CLASSES, HIDDEN, device=DEVICE) / 4
    head = (reference_head + torch.randn_like(reference_head) / 40).requires_grad_()
    labels, rewards = torch.randint(CLASSES, (SEQUENCES, LENGTH), device=DEVICE), torch.randn(SEQUENCES, device=DEVICE)
    labels[:, :PROMPT] = -100

    def step(objective: Callable[..., Tensor], stats_of: Callable[..., tk.TokenStats]) -> tuple[float, Tensor]:
        with torch.no_grad():
            reference = stats_of(hidden, reference_head, labels).log_prob
        loss = objective(stats_of(hidden, head, labels), reference, labels != -100, rewards)
        return loss.item(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, [hidden, head])])

    print(f"{'':5} {'fused':>10} {'unfused':>10}  relative difference of the gradients")
    for objective in (dpo, kto, grpo):
        (ours, our_grads), (theirs, their_grads) = step(objective, fused), step(objective, unfused)
        print(
            f"{objective.__name__:5} {ours:10.6f} {theirs:10.6f}  {(our_grads - their_grads).norm() / their_grads.norm():.1e}"
        )


if __name__ == "__main__":
    main()
