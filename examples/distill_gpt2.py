"""Distil gpt2 into distilgpt2 on Python's own manual, from the two models' hidden states.

It prints the KL divergence on text that it does not train on. The first use downloads the models (900 MB).
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tkernels as tk

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--batch", type=int, default=2, help="sequences a step")
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    sizes = parser.parse_args()

    # In eval mode, dropout adds no divergence of its own.
    student, teacher = (AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval() for name in (STUDENT, TEACHER))
    teacher.requires_grad_(False)
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(STUDENT)(text, verbose=False).input_ids, device=DEVICE)
    torch.manual_seed(0)
    sequences = tokens.unfold(0, sizes.length, sizes.length)
    held_out, *batches = sequences[torch.randperm(len(sequences))].split(sizes.batch)[: sizes.steps + 1]

    def divergence(input_ids: Tensor) -> Tensor:
        hidden, teacher_hidden = (model.transformer(input_ids).last_hidden_state for model in (student, teacher))
        loss: Tensor = tk.linear_distill_loss(
            hidden, student.lm_head.weight, tk.LinearTeacher(teacher_hidden, teacher.lm_head.weight)
        )
        return loss

    def report(step: int) -> None:
        with torch.no_grad():
            print(f"step {step:<3} held-out KL {divergence(held_out):.4f}", flush=True)

    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5, fused=True)
    report(0)
    for step, input_ids in enumerate(batches, 1):
        divergence(input_ids).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 0:
            report(step)


if __name__ == "__main__":
    main()
