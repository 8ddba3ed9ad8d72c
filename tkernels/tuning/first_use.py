"""Tune a size bucket when a real call first meets it. The call's inputs are only read; all outputs are scratch."""

import functools
import threading
import time
import warnings

import torch

from tkernels._torch import tree_map_only
from tkernels.host.operator import Call
from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import Gpu, planning_for
from tkernels.perf.results import Spread
from tkernels.perf.text import first_line
from tkernels.perf.timer import GpuTimer
from tkernels.tuning import tasks
from tkernels.tuning.race import CandidateCrashError, Config, line_up, race
from tkernels.tuning.record import Candidate

SECONDS_PER_BUCKET = 10
MAX_SIGNATURES = 4096

_lock = threading.Lock()
_settled_signatures: set[object] = set()
_attempted: set[tuple[Gpu, tables.Key]] = set()


@functools.cache
def timer_for(device: torch.device) -> GpuTimer | None:
    return GpuTimer(device) if device.type == "cuda" else None


def tune_missing(call: Call) -> None:
    signature = (call.func, *map(_signature, call.args))
    if signature in _settled_signatures:
        return
    timer = timer_for(next(value.device for value in call.args if isinstance(value, torch.Tensor)))
    if timer is None:
        return
    with timer.session():
        # Timing would break a capture. The bucket waits for a call outside one.
        if timer.is_capturing():
            return
        with _lock:
            # A winner can move the launches after it to other keys, so each round looks afresh.
            while missing := _first_missing(call, timer.gpu):
                _attempted.add((timer.gpu, missing[0]))
                try:
                    _tune(call, *missing, timer)
                except Exception as error:
                    warnings.warn(f"tkernels could not tune {missing[0].kernel}: {first_line(error)}", stacklevel=1)
    if len(_settled_signatures) >= MAX_SIGNATURES:
        _settled_signatures.clear()
    _settled_signatures.add(signature)


def _signature(value: object) -> object:
    """All of an argument that can bear on a plan."""
    if isinstance(value, torch.Tensor):
        return value.device, value.dtype, value.shape, value.stride()
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    return float if isinstance(value, float) else value


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _first_missing(call: Call, gpu: Gpu) -> tuple[tables.Key, Launch] | None:
    # Recording skips only the kernels. With real tensors, the matmuls between them would run.
    sketch = functools.partial(call.func, *tree_map_only(torch.Tensor, _on_meta, call.args))

    def search() -> tuple[tables.Key, Launch] | None:
        with planning_for(gpu):
            launches = tasks.launches_by_key(sketch)
        for key, launch in launches.items():
            if (launch.plan.source == "heuristic" or launch.plan.borrowed) and (gpu, key) not in _attempted:
                return key, launch
        return None

    if search() is None:
        return None
    # Another rank may have got there first.
    tables.refresh(tables.user_table(gpu))
    forget_plans()
    return search()


def _tune(call: Call, key: tables.Key, launch: Launch, timer: GpuTimer) -> None:
    # An operator has no reference of its own, and the tests vouch for the answer that it gives untuned.
    expected = call()
    outcome = line_up(launch, timer.gpu, survives_a_hang=False)
    target = timer.target()

    def screen(candidate: Candidate) -> None:
        candidate.become(tasks.screened(call, key, candidate, target))

    def check(config: Config) -> str:
        try:
            return tasks.fault(call, key, config, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CandidateCrashError(first_line(error)) from error

    def clock(config: Config, milliseconds: float) -> Spread:
        # No graph: other threads of a training process may do what a capture forbids.
        with tasks.trying(key, config):
            return timer.device_us(call, milliseconds)

    race(outcome, check, clock, time.monotonic() + SECONDS_PER_BUCKET, screen)
    for candidate in outcome.candidates:
        if candidate.status in ("crashed", "wrong"):
            warnings.warn(f"tkernels dropped {key.kernel} with {candidate.name}: {candidate.note}", stacklevel=1)
    if outcome.winner is not None:
        tables.store(tables.user_table(timer.gpu), [outcome.table_entry()])
        forget_plans()
