"""One candidate on one operator call: compiled, checked or timed."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import triton
from torch import Tensor

from tkernels.host.operator import Call
from tkernels.launcher.choose import choosing, table_key
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Gpu, Problem
from tkernels.launcher.tables import Key
from tkernels.offline.compiler import Target, TooLargeError, compile_launch
from tkernels.offline.poison import PoisonedMemory
from tkernels.perf.agreement import disagreement
from tkernels.perf.text import first_line
from tkernels.tuning.race import Config
from tkernels.tuning.record import Candidate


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
