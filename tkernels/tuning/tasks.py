"""The table keys that a job reaches, and one candidate on one of them: compiled, checked or timed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tkernels._settings import configure
from tkernels.host.operator import Call, operator_calls
from tkernels.launcher.choose import choosing, table_key
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Gpu, Problem, planning_for
from tkernels.launcher.tables import Key
from tkernels.offline.compiler import Target, TooLargeError, compile_launch
from tkernels.offline.torch_model import PoisonedMemory
from tkernels.perf.agreement import disagreement
from tkernels.perf.results import Spread
from tkernels.perf.steps import Step, make_step, passes_of
from tkernels.perf.text import first_line
from tkernels.perf.timer import GpuTimer
from tkernels.tuning.race import Config, line_up
from tkernels.tuning.recipes import Job
from tkernels.tuning.record import Candidate, Outcome

FLOAT16_LOSS_SCALE = 1024


class Task(NamedTuple):
    """`key` is launched by operator call number `call` of the job's `passes`."""

    job: Job
    passes: str
    call: int
    key: Key


def discover(jobs: Sequence[Job], gpu: Gpu) -> dict[Task, Outcome]:
    """One task for each key, from the first job that reaches it. Meta tensors do for this."""
    found: dict[Key, tuple[Task, Outcome]] = {}
    with untuned(gpu):
        for job in jobs:
            for passes in passes_of(job.spec):
                for index, call in enumerate(_sketched_calls(job, passes)):
                    for key, launch in launches_by_key(call).items():
                        found.setdefault(
                            key, (Task(job, passes, index, key), line_up(launch, gpu, survives_a_hang=True))
                        )
    return dict(found.values())


def screen(task: Task, candidate: Candidate, target: Target, gpu: Gpu) -> Candidate:
    with untuned(gpu):
        return screened(_sketched_calls(task.job, task.passes)[task.call], task.key, candidate, target)


def check(task: Task, timer: GpuTimer, config: Config) -> str:
    with timer.session(), untuned(timer.gpu):
        step, expected, _ = _prepared(task.job, task.passes, timer.device)
        return fault(step, task.key, config, expected)


def clock(task: Task, timer: GpuTimer, config: Config, milliseconds: float) -> Spread:
    """The whole operator call is timed, since a configuration also sets the work of any launch that follows."""
    with timer.session(), untuned(timer.gpu):
        _, _, calls = _prepared(task.job, task.passes, timer.device)
        with trying(task.key, config):
            replay, _ = timer.capture(calls[task.call])
        return timer.device_us(replay, milliseconds)


@contextmanager
def untuned(gpu: Gpu) -> Iterator[None]:
    """Ignore the tables, which the sweep is changing: a stored winner could move a later launch to another key."""
    with (
        configure(backend="triton", check=False, autotune=False),
        planning_for(gpu),
        choosing(lambda kernel, problem, gpu: kernel.tiling.heuristic(problem, gpu)),
    ):
        yield


def _step(job: Job, passes: str, device: torch.device | str) -> Step:
    # Not 1, with which a candidate that forgot to multiply would pass. Unscaled, a large mean's gradient is all zeros
    # in float16.
    grad_output = 0.75 * (FLOAT16_LOSS_SCALE if job.dtype == torch.float16 else 1)
    return make_step(job.spec, job.spec.function, passes, job.arguments(device), grad_output)


def _sketched_calls(job: Job, passes: str) -> Sequence[Call]:
    step = _step(job, passes, "meta")
    with operator_calls() as calls:
        step()
    return calls


@functools.lru_cache(maxsize=1)
def _prepared(job: Job, passes: str, device: torch.device) -> tuple[Step, Sequence[Tensor], Sequence[Call]]:
    # The cache would hold the last job's tensors until this one's were all made.
    _prepared.cache_clear()
    step = _step(job, passes, device)
    with configure(backend="reference"):
        expected = step()
    with operator_calls() as calls:
        step()
    return step, expected, calls


def trying(key: Key, config: Config) -> AbstractContextManager[None]:
    """Use `config` for `key` alone: an operator may launch the same kernel again, on another problem."""

    def choose(kernel: Kernel, problem: Problem, gpu: Gpu) -> triton.Config | None:
        space = kernel.tiling.candidates(problem) if table_key(kernel, problem) == key else ()
        return next((option for option in space if option.all_kwargs() == config), None)

    return choosing(choose)


def launches_by_key(call: Call) -> dict[Key, Launch]:
    """What `call` would launch. Nothing runs."""
    with recording(this_thread_only=True) as launches:
        call()
    return {table_key(launch.kernel, launch.plan.problem): launch for launch in launches}


def screened(call: Call, key: Key, candidate: Candidate, target: Target) -> Candidate:
    try:
        with trying(key, candidate.config):
            binary = compile_launch(launches_by_key(call)[key], target)
    except TooLargeError as error:
        return dataclasses.replace(candidate, status="too large", note=str(error))
    except Exception as error:
        return dataclasses.replace(candidate, status="does not compile", note=first_line(error))
    candidate = dataclasses.replace(candidate, registers=binary.registers, shared_bytes=binary.shared_bytes)
    if binary.spill_bytes:
        return dataclasses.replace(candidate, status="spills", note=f"{binary.spill_bytes} bytes a thread")
    return dataclasses.replace(candidate, status="screened")


def fault(step: Callable[[], Sequence[Tensor]], key: Key, config: Config, expected: Sequence[Tensor]) -> str:
    """What is wrong with the answer that `step` writes, under `config`, into fresh and poisoned memory."""
    with trying(key, config), PoisonedMemory():  # type: ignore[no-untyped-call]
        actual = step()
    return disagreement(actual, expected)
