"""Run a function on two real processes that form a process group."""

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

WORLD_SIZE = 2
ON_GPUS = torch.cuda.device_count() >= WORLD_SIZE


def on_two_ranks(function, *args, timeout=240):
    """Call `function(rank, device, *args)` on each rank, and return the list of the results.

    The function must be defined at the top level of a module under `tests`, and its results must suit `torch.save`.
    A rank's exception is raised here with its traceback, and a hang becomes a TimeoutError after `timeout` seconds.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = mp.spawn(_run_rank, (folder, function, args), nprocs=WORLD_SIZE, join=False)
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} did not end on every rank within {timeout} s")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [torch.load(folder / f"{rank}.pt", "cpu", weights_only=False) for rank in range(WORLD_SIZE)]


def _run_rank(rank, folder, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if ON_GPUS else torch.device("cpu")
    if ON_GPUS:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), WORLD_SIZE)
    dist.init_process_group("nccl" if ON_GPUS else "gloo", store=store, rank=rank, world_size=WORLD_SIZE)
    torch.save(function(rank, device, *args), folder / f"{rank}.pt")
    # A rank that left early would reset the connection under the other's last collective.
    dist.barrier()
    dist.destroy_process_group()
