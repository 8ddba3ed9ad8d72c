"""Fine-tune distilgpt2 on Python's own manual for a few steps, with and without the patch.

Each run has a process to itself, so that its peak memory is its own. The first use downloads the model (350 MB).
"""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tkernels.integrations.transformers import patch

MODEL = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def finetune(patched: bool, steps: int, batch: int, length: int) -> tuple[list[float], int]:
    """Return each step's loss, and the peak memory in bytes."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).train()
    if patched:
        print(f"Patched: {patch(model)}", flush=True)

    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
    batches = torch.tensor(tokens[: steps * batch * length], device=DEVICE).view(steps, batch, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    # Both runs then drop out the same units.
    torch.manual_seed(0)
    losses = []
    for input_ids in batches:
        loss = model(input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, peak_bytes()


def peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="sequences a step")
    parser.add_argument("--length", type=int, default=256, help="tokens a sequence")
    sizes = vars(parser.parse_args())

    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        stock_losses, stock_peak = pool.submit(finetune, patched=False, **sizes).result()
        patched_losses, patched_peak = pool.submit(finetune, patched=True, **sizes).result()

    print(f"{'':8} {'stock':>10} {'patched':>10}")
    for step, (stock, patched) in enumerate(zip(stock_losses, patched_losses, strict=True)):
        print(f"loss {step:<3} {stock:10.6f} {patched:10.6f}")
    what = f"allocated on {torch.cuda.get_device_name()}" if DEVICE == "cuda" else "resident in the process, on the CPU"
    print(f"peak MiB {stock_peak / 2**20:10.0f} {patched_peak / 2**20:10.0f}   {what}")


if __name__ == "__main__":
    main()
