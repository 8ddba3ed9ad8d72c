"""Screen, check, time and store, within a budget."""

import contextlib
import functools
import itertools
import math
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tkernels.catalog import OPS
from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans
from tkernels.launcher.plan import H100, Gpu
from tkernels.offline.compiler import Target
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
Work = dict[Task, Outcome]

MAX_COMPILERS = 16
RECORD = "sweep.json"


def run(
    jobs: Sequence[Job], hardware: GpuTimer | Target, budget: float | None, out: Path | None, progress: Progress
) -> Record:
    """With a mere Target, stop after screening. The record in `out` is saved as each key is finished."""
    deadline = time.monotonic() + (budget or math.inf)
    if isinstance(hardware, Target):
        timer, gpu, target = None, H100, hardware
        skipped: tuple[str, ...] = ()
    else:
        with hardware.session():
            timer = hardware
            gpu = hardware.gpu
            target = hardware.target()
            jobs, skipped = _those_that_fit(jobs, hardware)
    work = tasks.discover(jobs, gpu)
    origin = gpu.name if timer else None, target.name, provenance.versions(), provenance.commit()
    record = Record(*origin, None, list(work.values()), skipped)
    if timer:
        folders.require_writable(tables.user_table(gpu).parent)
    earlier = _claim(out, record) if out else None
    turns = _by_turn(work)
    if timer:
        known = {outcome.key: outcome for outcome in earlier.outcomes} if earlier else {}
        turns = [part for left in _resume(work, record, tables.user_table(gpu), known) for part in _by_turn(left)]

    def save() -> None:
        if out:
            record.after(earlier).save(out / RECORD)

    screened = _counting(progress, "Screening", sum(len(each.candidates) for turn in turns for each in turn.values()))
    timed = _counting(progress, "Timing", sum(map(len, turns)))
    with contextlib.ExitStack() as stack:
        stack.callback(save)
        workers = [stack.enter_context(Worker()) for _ in range(min(os.cpu_count() or 1, MAX_COMPILERS))]
        for turn in turns:
            halfway = (time.monotonic() + deadline) / 2
            _screen_all(turn, workers, target, gpu, halfway if timer else deadline, screened)
            if timer:
                for _ in _race_all(turn, workers[-1], timer, target, record, deadline):
                    save()
                    timed()
    if out:
        from tkernels.tuning import summary

        summary.write_page(record.after(earlier), out)
    return record


def _those_that_fit(jobs: Sequence[Job], timer: GpuTimer) -> tuple[list[Job], tuple[str, ...]]:
    """And a line for each of the others."""
    free = timer.free_bytes()
    fitting = []
    reasons = []
    for job in jobs:
        if (needed := bytes_to_check(OPS[job.op].min_traffic(job.arguments("meta")), job.dtype)) <= free:
            fitting.append(job)
        else:
            reasons.append(
                f"{job.op} at shape {list(job.shape)} needs about {needed / 2**30:.1f} GiB to be checked against "
                f"its reference, and {timer.gpu.name} has {free / 2**30:.1f} GiB free"
            )
    if reasons and not fitting:
        raise ValueError("; ".join(dict.fromkeys(reasons)))
    return fitting, tuple(f"Skipped: {reason}." for reason in dict.fromkeys(reasons))


def _claim(out: Path, record: Record) -> Record | None:
    """Make the folder ready, and give the record in it that this sweep adds to."""
    folders.claim(out, "tune", [], {RECORD: Record.load})
    earlier = Record.load(out / RECORD) if (out / RECORD).exists() else None
    folders.claim(out, "tune", {f"{outcome.kernel}.png" for outcome in record.after(earlier).outcomes}, {})
    if earlier and earlier.gpu not in (None, record.gpu):
        raise ValueError(f"{out / RECORD} holds a sweep timed on {earlier.gpu}; choose another folder")
    if earlier and (earlier.gpu, earlier.target) != (record.gpu, record.target):
        folders.set_aside(out / RECORD)
        return None
    return earlier


def _by_turn(work: Work) -> list[Work]:
    turns = sorted({task.job.turn for task in work})
    return [{task: outcome for task, outcome in work.items() if task.job.turn == turn} for turn in turns]


def _counting(progress: Progress, stage: str, total: int) -> Callable[[], None]:
    done = itertools.count(1)
    return lambda: progress(stage, next(done), total)


def _resume(work: Work, record: Record, table: Path, earlier: dict[tables.Key, Outcome]) -> tuple[Work, Work]:
    """The tasks that are left: those with no entry, and those whose sweep a deadline cut short."""
    stored = tables.refresh(table)
    missing = {}
    partial = {}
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
    return missing, partial


def _screen_all(
    work: Work, workers: Sequence[Worker], target: Target, gpu: Gpu, deadline: float, screened: Callable[[], None]
) -> None:
    """Every task's nearest candidates go before any task's farther ones, so a deadline cuts the least promising."""
    slots = [(task, rank) for task, outcome in work.items() for rank in range(len(outcome.candidates))]
    slots.sort(key=lambda slot: slot[1])
    idle: queue.LifoQueue[Worker] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)

    def screen(slot: tuple[Task, int]) -> None:
        task, rank = slot
        if time.monotonic() < deadline:
            worker = idle.get()
            try:
                _screen(worker, task, target, gpu, work[task].candidates[rank])
            finally:
                idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for _ in threads.map(screen, slots):
            screened()
    finally:
        threads.shutdown(cancel_futures=True)


def _screen(worker: Worker, task: Task, target: Target, gpu: Gpu, candidate: Candidate) -> None:
    if candidate.status != "not reached":
        return
    try:
        candidate.become(worker.call(tasks.screen, task, candidate, target, gpu))
    except CandidateCrashError as error:
        candidate.status = "does not compile"
        candidate.note = str(error)


def _race_all(
    work: Work, worker: Worker, timer: GpuTimer, target: Target, record: Record, deadline: float
) -> Iterator[None]:
    """The tasks share the time equally. It yields as each one's winner is stored."""
    table = tables.user_table(timer.gpu)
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
        yield
