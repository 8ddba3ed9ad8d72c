"""The stages. Each keeps to its time by deadline, and returns whether all went well."""

import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import torch

from scripts.gpu_visit.archive import Archive
from scripts.gpu_visit.fake_timer import FakeGpuTimer
from scripts.gpu_visit.testing import Step, pytest, run_queues
from tkernels.catalog import OPS
from tkernels.catalog.spec import Op
from tkernels.launcher import tables
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import Gpu
from tkernels.perf import benchmark, summary
from tkernels.perf.benchmark import Job
from tkernels.perf.provenance import CHECKOUT
from tkernels.perf.results import Report
from tkernels.perf.steps import passes_of
from tkernels.perf.timer import GpuTimer
from tkernels.tuning import race, recipes, sweep, tasks
from tkernels.tuning import summary as sweep_summary
from tkernels.tuning.record import Outcome

# Of a stage's time, the rest is for starting, for the job in hand at the deadline, and for the plots.
HEADLINE_TEST_SECONDS = 180
HEADLINE_SECONDS = 400
WORK_SECONDS = 360
RECIPE = CHECKOUT / "autotune" / "shipped.toml"
# What most users come for.
LANGUAGE_MODEL_OPS = (
    "cross_entropy",
    "linear_cross_entropy",
    "token_stats",
    "linear_token_stats",
    "distill_loss",
    "linear_distill_loss",
)
WORKERS = ("--numprocesses=auto", "--maxprocesses=12")


def headline(timer: GpuTimer, archive: Archive, ops: Sequence[Op], patience: float) -> bool:
    deadline = time.monotonic() + patience * HEADLINE_SECONDS
    step = Step("headline", _pytest(ops, "tests/gpu", "-m", "gpu", *WORKERS), HEADLINE_TEST_SECONDS)
    passed = run_queues([[step]], archive, patience)
    chosen = ops if len(ops) < len(OPS) else [OPS[name] for name in LANGUAGE_MODEL_OPS]
    return _time(headline_jobs(_jobs(chosen, timer), timer), timer, archive, deadline) and passed


def headline_jobs(jobs: Sequence[Job], timer: GpuTimer) -> list[Job]:
    """The smallest job for each target, and for an op with none of those that fits the device, its smallest that does.

    Every op has a job before any has a second, in case time runs out.
    """
    queues = []
    for name in dict.fromkeys(job.op.name for job in jobs):
        own = sorted((job for job in jobs if job.op.name == name), key=lambda job: job.op.elements(job.shape))
        chosen = sorted(benchmark.one_for_each_goal(own), key=jobs.index)
        with timer.session():
            if not any(benchmark.fits(job, timer) for job in chosen):
                chosen[:0] = itertools.islice((job for job in own if benchmark.fits(job, timer)), 1)
        queues.append(map(_for_training_and_its_targets, chosen))
    return [job for turn in itertools.zip_longest(*queues) for job in turn if job]


def _for_training_and_its_targets(job: Job) -> Job:
    """Each further pass would cost a compile of torch.compile's."""
    named = {passes for goal in benchmark.goals_of(job) for passes in (goal.passes, goal.baseline_passes)}
    training, *others = passes_of(job.op)
    return job._replace(passes=(training, *(passes for passes in others if passes in named)))


def tests(timer: GpuTimer, archive: Archive, ops: Sequence[Op], patience: float) -> bool:
    def sanitized(tool: str, words: str) -> Step:
        sanitizer = (
            [] if isinstance(timer, FakeGpuTimer) else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        )
        # With the caching allocator, a wild access lands in memory that the process owns, and goes unseen.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Step(tool, [*sanitizer, *_pytest(ops, "tests/gpu", words=words)], 400, uncached)

    # The sanitizers run beside the rest. The huge tensors wait for the suite, whose workers hold memory too.
    suite = Step("suite", _pytest(ops, "-m", "gpu and not (slow or exhaustive)", *WORKERS), 340)
    huge = Step("huge", _pytest(ops, "tests/gpu", "-m", "huge"), 100)
    memcheck, racecheck = sanitized("memcheck", "small_cases or vocabulary"), sanitized("racecheck", "small_cases")
    return run_queues([[suite, huge], [memcheck], [racecheck]], archive, patience)


def tune(timer: GpuTimer, archive: Archive, ops: Sequence[Op], patience: float) -> bool:
    jobs = recipes.in_own_half_type(recipes.load(RECIPE, [op.name for op in ops]), timer.target())
    line_up = race.line_up
    if isinstance(timer, FakeGpuTimer):
        jobs = list({job.op: job._replace(shape=OPS[job.op].cases[job.case].shape) for job in reversed(jobs)}.values())
        line_up = _heuristic_and_one_rival

    def progress(stage: str, done: int, total: int) -> None:
        if stage == "Timing":
            archive.save()

    with (
        mock.patch.dict(os.environ, TKERNELS_CACHE_DIR=str(archive.folder / "table")),
        mock.patch.object(tasks, "line_up", line_up),
    ):
        # What is filed need not be swept again.
        (_, own), (_, shipped) = tables.search_path(timer.gpu)
        tables.store(own, (tables.read(shipped) | tables.read(own)).values())
        record = sweep.run(jobs, timer, patience * WORK_SECONDS, archive.folder / "record", progress)
    print(sweep_summary.for_console(record))
    fallen = [each for outcome in record.outcomes for each in outcome.candidates if each.status in ("crashed", "wrong")]
    return record.table is not None and all(each.note.startswith(torch.OutOfMemoryError.__name__) for each in fallen)


def _heuristic_and_one_rival(launch: Launch, gpu: Gpu, *, survives_a_hang: bool) -> Outcome:
    """This keeps a rehearsal short. A deadline could pass on a busy machine before any worker had started."""
    outcome = race.line_up(launch, gpu, survives_a_hang=survives_a_hang)
    return dataclasses.replace(outcome, candidates=outcome.candidates[:2])


def bench(timer: GpuTimer, archive: Archive, ops: Sequence[Op], patience: float) -> bool:
    return _time(_jobs(ops, timer), timer, archive, time.monotonic() + patience * WORK_SECONDS)


def _pytest(ops: Sequence[Op], *options: str, words: str = "") -> list[str]:
    names = " or ".join(op.name for op in ops) if len(ops) < len(OPS) else ""
    return pytest(*options, "-k", " and ".join(f"({part})" for part in (words, names) if part))


def _jobs(ops: Sequence[Op], timer: GpuTimer) -> list[Job]:
    if not isinstance(timer, FakeGpuTimer):
        return benchmark.plan_jobs(ops, timer, quick=False)
    largest_first = sorted(benchmark.plan_jobs(ops, None, quick=True), key=lambda job: -math.prod(job.shape))
    smallest = {(job.op.name, job.workload): job for job in largest_first}.values()
    return [job._replace(shape=job.op.few_rows(job.shape)) for job in smallest]


def _time(jobs: Sequence[Job], timer: GpuTimer, archive: Archive, deadline: float) -> bool:
    """Time the jobs that no earlier run has, with the winners of a sweep beside the archive or else filed."""
    swept = archive.folder.parent / "swept"
    if (sweep_archive := archive.path.with_name("sweep.zip")).exists():
        shutil.unpack_archive(sweep_archive, swept)
    filed = CHECKOUT / "perf_reports" / timer.gpu.slug
    earlier = [Report.load(folder) for folder in (archive.folder, filed) if (folder / "results.json").exists()]
    with mock.patch.dict(os.environ, TKERNELS_CACHE_DIR=str(swept / "table")):
        if all(benchmark.blank_result(job, timer).sources == ["heuristic"] for job in jobs):
            warnings.warn(f"no table for {timer.gpu.name} is filed, so these are the heuristics' times", stacklevel=1)
        report = None
        try:
            with contextlib.closing(benchmark.run(jobs, timer, earlier)) as reports:
                for report in reports:
                    report.save(archive.folder / "results.json")
                    archive.save()
                    if time.monotonic() > deadline and not isinstance(timer, FakeGpuTimer):
                        break
        finally:
            # Also after the alarm.
            if report:
                summary.write_page(report, archive.folder)
                print(summary.for_console(report))
    return report is not None and not report.faults


class Stage(NamedTuple):
    """The alarm ends a job that overruns."""

    run: Callable[[GpuTimer, Archive, Sequence[Op], float], bool]
    alarm_seconds: int


STAGES = {
    "headline": Stage(headline, 450),
    "tests": Stage(tests, 460),
    "sweep": Stage(tune, 420),
    "bench": Stage(bench, 420),
}
