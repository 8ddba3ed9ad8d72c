"""A Triton kernel together with everything needed to plan it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton

from tkernels.launcher import tables
from tkernels.launcher.execute import Launch, execute
from tkernels.launcher.fingerprint import fingerprint
from tkernels.launcher.plan import GRID_LIMITS, Gpu, Grid, Plan, Problem, Source, gpu_for


@dataclass(frozen=True)
class Schedule:
    """A search space, the choice to make in it when nothing is tuned, and the grid that a choice needs.

    Every configuration in `space` must be correct for every problem.
    """

    space: Sequence[triton.Config]
    heuristic: Callable[[Problem, Gpu], triton.Config]
    grid: Callable[[Problem, triton.Config, Gpu], Grid]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`sparse` maps a launch's arguments to the elements it touches in tensors that it gathers or scatters."""

    function: Any
    schedule: Schedule
    sparse: Callable[[Mapping[str, Any]], Mapping[str, int]] | None = None

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.function.fn)

    def plan(self, problem: Problem, device: torch.device) -> Plan:
        return plan(self, problem, gpu_for(device))

    def launch(self, plan: Plan, device: torch.device, /, **arguments: Any) -> None:
        if 0 not in plan.grid:
            execute(Launch(self, plan, device, arguments))


Chooser = Callable[[Kernel, Problem, Gpu], "triton.Config | None"]
_choosers: list[Chooser] = []


@functools.lru_cache(maxsize=4096)
def plan(kernel: Kernel, problem: Problem, gpu: Gpu) -> Plan:
    config, source, borrowed = _choose_config(kernel, problem, gpu)
    grid = kernel.schedule.grid(problem, config, gpu)
    if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
        raise ValueError(f"{kernel.name} needs a grid of {grid} for {problem.shape}; the limit is {GRID_LIMITS}")
    return Plan(grid, config, source, problem, borrowed)


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Let `chooser` override the tables and the heuristics, wherever it returns a configuration."""
    _choosers.append(chooser)
    plan.cache_clear()
    try:
        yield
    finally:
        _choosers.remove(chooser)
        plan.cache_clear()


def override(kernel: Kernel, config: triton.Config) -> AbstractContextManager[None]:
    return choosing(lambda asking, problem, gpu: config if asking is kernel else None)


def table_key(kernel: Kernel, problem: Problem) -> tables.Key:
    release = ".".join(triton.__version__.split(".")[:2])
    dtype = str(problem.dtype).removeprefix("torch.")
    return tables.Key(kernel.name, kernel.fingerprint, release, dtype, problem.variant, problem.bucket)


def _choose_config(kernel: Kernel, problem: Problem, gpu: Gpu) -> tuple[triton.Config, Source, str]:
    for chooser in reversed(_choosers):
        if config := chooser(kernel, problem, gpu):
            return config, "override", ""
    schedule, heuristic = kernel.schedule, kernel.schedule.heuristic(problem, gpu)
    if any(tables.read(path) for _, path in tables.search_path(gpu)):
        key = table_key(kernel, problem)
        # One program needs no second launch. What won at a larger size could split the work, and lose that.
        is_small = math.prod(schedule.grid(problem, heuristic, gpu)) <= 1
        for source, found, entry in tables.nearest_first(key, gpu, other_rows=not is_small):
            # Only the search space is known to be correct, so an entry outside it is stale.
            for config in schedule.space:
                if config.all_kwargs() == entry.get("config"):
                    return config, source, found.difference_from(key)
    return heuristic, "heuristic", ""
