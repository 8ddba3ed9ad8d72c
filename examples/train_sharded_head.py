"""Train a classifier whose head is split by class over the ranks, beside an unsplit copy as a check.

torchrun --standalone --nproc-per-node 2 examples/train_sharded_head.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn

import tkernels as tk

STEPS, TOKENS, HIDDEN, CLASSES = 10, 256, 32, 1001


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # One seed gives every rank the same body and the same batch.
    torch.manual_seed(0)
    body = nn.Linear(HIDDEN, HIDDEN).to(device)
    features, labels = torch.randn(TOKENS, HIDDEN).to(device), torch.randint(CLASSES, (TOKENS,)).to(device)
    whole_body, whole_head = copy.deepcopy(body), nn.Parameter(torch.randn(CLASSES, HIDDEN).to(device) / HIDDEN)
    first, last = CLASSES * rank // ranks, CLASSES * (rank + 1) // ranks
    head = nn.Parameter(whole_head[first:last].detach().clone())

    optimizer = torch.optim.SGD([*body.parameters(), head, *whole_body.parameters(), whole_head], lr=5.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        # The body's gradient comes back whole on every rank, so the bodies stay equal with no further exchange.
        loss = tk.distributed.linear_cross_entropy(body(features), head, labels, class_offset=first)
        check = nn.functional.cross_entropy(whole_body(features) @ whole_head.T, labels)
        (loss + check).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}   over {ranks} ranks {loss.item():.6f}   unsplit {check.item():.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
