"""Choose a kernel's configuration for a problem: an override, a tuned entry, or the heuristic's."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from tkernels._triton import triton
from tkernels.launcher import tables
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.plan import GRID_LIMITS, Gpu, Plan, Problem, Source, gpu_for

Chooser = Callable[[Kernel, Problem, Gpu], "triton.Config | None"]
_choosers: list[Chooser] = []
# What `launcher.replay` keeps. It holds plans, so it is forgotten with them.
replays: dict[tuple[object, ...], object] = {}


def plan_on(kernel: Kernel, problem: Problem, device: torch.device) -> Plan:
    return plan(kernel, problem, gpu_for(device))


@functools.lru_cache(maxsize=4096)
def plan(kernel: Kernel, problem: Problem, gpu: Gpu) -> Plan:
    config, source, borrowed = _choose_config(kernel, problem, gpu)
    grid = kernel.tiling.grid(problem, config, gpu)
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
        raise ValueError(f"{kernel.name} needs a grid of {grid} for {problem.shape}; the limit is {GRID_LIMITS}")
    return Plan(grid, config, source, problem, borrowed)


def forget_plans() -> None:
    """After a change to the tables, or to the overrides."""
    plan.cache_clear()
    replays.clear()


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Let `chooser` override the tables and the heuristics, wherever it returns a configuration."""
    _choosers.append(chooser)
    forget_plans()
    try:
        yield
    finally:
        _choosers.remove(chooser)
        forget_plans()


def override(kernel: Kernel, config: triton.Config) -> AbstractContextManager[None]:
    return choosing(lambda asking, problem, gpu: config if asking is kernel else None)


def table_key(kernel: Kernel, problem: Problem) -> tables.Key:
    release = ".".join(triton.__version__.split(".")[:2])
    dtype = str(problem.dtype).removeprefix("torch.")
    return tables.Key(kernel.name, kernel.fingerprint, release, dtype, str(problem.variant), problem.bucket)


def _choose_config(kernel: Kernel, problem: Problem, gpu: Gpu) -> tuple[triton.Config, Source, str]:
    for chooser in reversed(_choosers):
        if config := chooser(kernel, problem, gpu):
            return config, "override", ""
    tiling = kernel.tiling
    heuristic = kernel.tiling.heuristic(problem, gpu)
    if any(tables.read(path) for _, path in tables.search_path(gpu)):
        key = table_key(kernel, problem)
        # One program needs no second launch. What won at a larger size could split the work, and lose that.
        is_small = math.prod(tiling.grid(problem, heuristic, gpu)) <= 1
        for source, found, entry in tables.nearest_first(key, gpu, other_rows=not is_small):
            # Only the search space is known to be correct, so an entry outside it is stale.
            for config in tiling.candidates(problem):
                if config.all_kwargs() == entry.get("config"):
                    return config, source, found.difference_from(key)
    return heuristic, "heuristic", ""
