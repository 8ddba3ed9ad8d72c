"""DPO, KTO and GRPO as a few lines of torch over `linear_token_stats`, each beside the same lines over whole logits.

The model is a stand-in: random hidden states, and a head with GPT-2's vocabulary. Each objective takes the
log-ratio of the policy's and the reference's probability for each token, which is 0 in the prompt.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tkernels as tk

SEQUENCES, LENGTH, PROMPT, HIDDEN, CLASSES = 8, 24, 6, 64, 50257
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BETA, CLIP, ENTROPY_BONUS = 0.1, 0.2, 0.01


def dpo(log_ratios: Tensor, entropy: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """The first half of the sequences are chosen, and the second half rejected."""
    chosen, rejected = log_ratios.sum(-1).chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def kto(log_ratios: Tensor, entropy: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """A sequence with a positive reward is desirable. The batch's own mean stands in for the KL estimate."""
    gains = log_ratios.sum(-1)
    baseline = gains.detach().mean().clamp(min=0)
    return 1 - torch.sigmoid(BETA * rewards.sign() * (gains - baseline)).mean()


def grpo(log_ratios: Tensor, entropy: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """The sequences are one group, sampled from the reference."""
    advantages = ((rewards - rewards.mean()) / rewards.std())[:, None]
    ratios = log_ratios.exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains + ENTROPY_BONUS * entropy) * mask).sum() / mask.sum()


def fused(hidden: Tensor, head: Tensor, labels: Tensor) -> Any:
    return tk.linear_token_stats(hidden, head, labels, stats=["entropy"], memory_budget=2**23)


def unfused(hidden: Tensor, head: Tensor, labels: Tensor) -> Any:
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

    def step(objective: Callable[..., Tensor], stats_of: Callable[..., Any]) -> tuple[float, Tensor]:
        with torch.no_grad():
            reference = stats_of(hidden, reference_head, labels).log_prob
        policy = stats_of(hidden, head, labels)
        loss = objective(policy.log_prob - reference, policy.entropy, labels != -100, rewards)
        return loss.item(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, [hidden, head])])

    print(f"{'':5} {'fused':>10} {'unfused':>10}  relative difference of the gradients")
    for objective in (dpo, kto, grpo):
        (ours, our_grads), (theirs, their_grads) = step(objective, fused), step(objective, unfused)
        error = (our_grads - their_grads).norm() / their_grads.norm()
        print(f"{objective.__name__:5} {ours:10.6f} {theirs:10.6f}  {error:.1e}")


if __name__ == "__main__":
    main()
