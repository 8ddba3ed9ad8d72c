"""Screen, check, time and store, within a budget."""

import contextlib
import functools
import math
import os
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans
from tkernels.launcher.plan import H100, Gpu
from tkernels.offline.compiler import Target
from tkernels.ops.catalog import OPS
from tkernels.perf import folders, provenance
from tkernels.perf.agreement import bytes_to_check
from tkernels.perf.timer import GpuTimer
from tkernels.tuning import tasks
from tkernels.tuning.race import CandidateCrashError, race
from tkernels.tuning.recipes import Job
from tkernels.tuning.record import Candidate, Outcome, Record
from tkernels.tuning.tasks import Task
from tkernels.tuning.worker import Worker

Progress = Callable[[str, int, int], None]

MOST_COMPILERS = 16
RECORD = "sweep.json"


def run(
    jobs: Sequence[Job], hardware: GpuTimer | Target, budget: float | None, out: Path | None, progress: Progress
) -> Record:
    """With a mere Target, stop after screening. The record in `out` is saved as each key is finished."""
    start, seconds = time.monotonic(), budget or math.inf
    if isinstance(hardware, Target):
        timer, gpu, target = None, H100, hardware
    else:
        with hardware.session():
            _require_room(jobs, hardware)
            timer, gpu, target = hardware, hardware.gpu, hardware.target()
    work = tasks.discover(jobs, gpu)
    record = Record(
        gpu.name if timer else None, target.name, provenance.versions(), provenance.commit(), None, list(work.values())
    )
    earlier = _claim(out, record) if out else None
    if timer:
        folders.require_writable(tables.user_table(gpu).parent)
        known = {outcome.key: outcome for outcome in earlier.outcomes} if earlier and earlier.gpu else {}
        work = _resume(work, record, tables.user_table(gpu), known)

    def save() -> None:
        if out:
            record.after(earlier).save(out / RECORD)

    try:
        _screen_all(work, target, gpu, start + (seconds / 2 if timer else seconds), progress)
        if timer:
            _race_all(work, timer, target, record, start + seconds, save, progress)
    finally:
        save()
    if out:
        from tkernels.tuning import summary

        summary.write_page(record.after(earlier), out)
    return record


def _require_room(jobs: Sequence[Job], timer: GpuTimer) -> None:
    free = timer.free_bytes()
    for job in jobs:
        if (needed := bytes_to_check(OPS[job.op].floor_bytes(job.arguments("meta")), job.dtype)) > free:
            raise ValueError(
                f"{job.op} at shape {list(job.shape)} needs about {needed / 2**30:.1f} GiB to be checked against "
                f"its reference, and {timer.gpu.name} has {free / 2**30:.1f} GiB free"
            )


def _claim(out: Path, record: Record) -> Record | None:
    """Make the folder ready, and give the record that it holds."""
    folders.claim(out, "tune", [], {RECORD: Record.load})
    earlier = Record.load(out / RECORD) if (out / RECORD).exists() else None
    folders.claim(out, "tune", {f"{outcome.kernel}.png" for outcome in record.after(earlier).outcomes}, {})
    if earlier and earlier.gpu not in (None, record.gpu):
        raise ValueError(f"{out / RECORD} holds a sweep timed on {earlier.gpu}; choose another folder")
    return earlier


def _resume(
    work: dict[Task, Outcome], record: Record, table: Path, earlier: dict[tables.Key, Outcome]
) -> dict[Task, Outcome]:
    """The tasks that are left: first those with no entry, then those whose sweep a deadline cut short."""
    stored, missing, partial = tables.refresh(table), {}, {}
    for task, outcome in work.items():
        entry = stored.get(task.key, {})
        configs = [candidate.config for candidate in outcome.candidates]
        if entry.get("config") not in configs:
            missing[task] = outcome
            continue
        record.table = table.name
        if entry.get("complete"):
            outcome.candidates = earlier.get(task.key, outcome).candidates
            outcome.winner = [candidate.config for candidate in outcome.candidates].index(entry["config"])
        else:
            # The winner so far is the rival that always runs, so that a shorter sweep cannot lose it.
            if rank := configs.index(entry["config"]):
                outcome.candidates.insert(1, outcome.candidates.pop(rank))
            partial[task] = outcome
    return missing | partial


def _screen_all(work: dict[Task, Outcome], target: Target, gpu: Gpu, deadline: float, progress: Progress) -> None:
    """Every task's nearest candidates go before any task's farther ones, so a deadline cuts the least promising."""
    slots = [(task, rank) for task, outcome in work.items() for rank in range(len(outcome.candidates))]
    slots.sort(key=lambda slot: slot[1])
    count = min(len(os.sched_getaffinity(0)), MOST_COMPILERS)
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()

    def screen(slot: tuple[Task, int]) -> None:
        task, rank = slot
        if time.monotonic() < deadline:
            worker = idle.get()
            try:
                _screen(worker, task, target, gpu, work[task].candidates[rank])
            finally:
                idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Worker()))
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for done, _ in enumerate(threads.map(screen, slots), start=1):
            progress("Screening", done, len(slots))


def _screen(worker: Worker, task: Task, target: Target, gpu: Gpu, candidate: Candidate) -> None:
    if candidate.status != "not reached":
        return
    try:
        candidate.become(worker.call(tasks.screen, task, candidate, target, gpu))
    except CandidateCrashError as error:
        candidate.status, candidate.note = "does not compile", str(error)


def _race_all(
    work: dict[Task, Outcome],
    timer: GpuTimer,
    target: Target,
    record: Record,
    deadline: float,
    save: Callable[[], None],
    progress: Progress,
) -> None:
    table = tables.user_table(timer.gpu)
    with Worker() as worker:
        for done, (task, outcome) in enumerate(work.items()):
            now = time.monotonic()
            if now > deadline:
                break
            race(
                outcome,
                check=functools.partial(worker.call, tasks.check, task, timer),
                clock=functools.partial(worker.call, tasks.clock, task, timer),
                deadline=now + (deadline - now) / (len(work) - done),
                screen=functools.partial(_screen, worker, task, target, timer.gpu),
            )
            if outcome.winner is not None:
                record.table = table.name if tables.store(table, [outcome.table_entry()]) else None
                forget_plans()
            save()
            progress("Timing", done + 1, len(work))
