"""Run a function on real processes that form a process group."""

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
    return on_ranks(WORLD_SIZE, function, *args, timeout=timeout)


def on_ranks(count, function, *args, timeout=240):
    """Call `function(rank, device, *args)` on each rank, and return the list of the results.

    The function must be defined at the top level of a module under `tests`, and its results must suit `torch.save`.
    A rank's exception is raised here with its traceback, and a hang becomes a TimeoutError after `timeout` seconds.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = mp.spawn(_run_rank, (count, folder, function, args), nprocs=count, join=False)
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} did not end on every rank within {timeout} s")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [torch.load(folder / f"{rank}.pt", "cpu", weights_only=False) for rank in range(count)]


def _run_rank(rank, count, folder, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    on_gpus = torch.cuda.device_count() >= count
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), count)
    dist.init_process_group("nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=count)
    torch.save(function(rank, device, *args), folder / f"{rank}.pt")
    # A rank that left early would reset the connection under the other's last collective.
    dist.barrier()
    dist.destroy_process_group()
