"""Train a small language model with `tk.nn.LMHead` in a plain FSDP2 loop, beside an unsharded copy as a check.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py
torchrun --standalone --nproc-per-node 4 examples/train_fsdp2.py --tensor-parallel 2
"""

import argparse
import copy
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tkernels as tk

STEPS, SEQUENCES, LENGTH, WIDTH, BYTES = 20, 16, 64, 64, 256


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = tk.nn.LMHead(WIDTH, BYTES, label_smoothing=0.1)

    def forward(self, tokens: Tensor, target: Tensor | None = None, normalizer: Tensor | None = None) -> Tensor:
        """The logits, or with a target the loss."""
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        hidden = self.block(self.embedding(tokens), mask, is_causal=True)
        output: Tensor = self.head(hidden, target, normalizer=normalizer)
        return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that split the head by class")
    tp_size = parser.parse_args().tensor_parallel
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    dp_size = dist.get_world_size() // tp_size
    mesh = init_device_mesh(device.type, (dp_size, tp_size), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    model = ByteModel().to(device)
    unsharded = copy.deepcopy(model)
    if tp_size > 1:
        parallelize_module(model.head, mesh["tp"], ColwiseParallel())
    for module in (model.block, model.head, model):
        fully_shard(module, mesh=mesh["dp"])
    # foreach cannot mix parameters that lie on different meshes.
    optimizer = torch.optim.SGD([*model.parameters(), *unsharded.parameters()], lr=0.5, foreach=False)

    text = "\n".join(topics.values()).encode()[: STEPS * SEQUENCES * (LENGTH + 1)]
    for step, batch in enumerate(torch.tensor(list(text), device=device).view(STEPS, SEQUENCES, LENGTH + 1)):
        tokens = batch[:, :-1]
        # Spaces are not trained on, so the ranks have different counts of labels.
        target = batch[:, 1:].masked_fill(batch[:, 1:] == ord(" "), -100)
        own = slice(mesh["dp"].get_local_rank(), None, dp_size)

        count = (target[own] != -100).sum()
        dist.all_reduce(count, group=mesh["dp"].get_group())
        loss = model(tokens[own], target[own], normalizer=count)
        # The ranks' losses add up to the whole batch's mean, and FSDP2 averages their gradients.
        (loss * dp_size).backward()

        check = F.cross_entropy(unsharded(tokens).mT, target, label_smoothing=0.1)
        check.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach().clone()
        dist.all_reduce(total, group=mesh["dp"].get_group())
        if dist.get_rank() == 0:
            print(f"step {step:2}   sharded {total.item():.6f}   unsharded {check.item():.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
