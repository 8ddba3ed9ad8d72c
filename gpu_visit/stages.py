"""The three stages. Each keeps to its time by deadline, and returns whether all went well."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from gpu_visit.archive import Archive
from gpu_visit.stand_in import StandIn
from tkernels.ops.catalog import OPS
from tkernels.perf import benchmark, summary
from tkernels.perf.provenance import CHECKOUT
from tkernels.perf.results import OURS
from tkernels.perf.rig import Rig
from tkernels.perf.text import for_markdown
from tkernels.tuning import recipes, sweep
from tkernels.tuning import summary as sweep_summary

# Of a stage's 8 minutes, the rest is for starting, for the job in hand at the deadline, and for the plots.
# The alarm ends a job that takes longer than that.
WORK_SECONDS = 390
ALARM_SECONDS = 460
REHEARSAL_SECONDS = 60
RECIPE = CHECKOUT / "autotune" / "shipped.toml"


def tests(rig: Rig, archive: Archive) -> bool:
    rehearsal = isinstance(rig, StandIn)
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    small = [*pytest, "tests/gpu", "-k", "small_cases"]

    def sanitized(tool: str) -> list[str]:
        return small if rehearsal else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *small]

    # With the caching allocator, a wild access lands in memory that the process owns, and goes unseen.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # The sanitizers run beside the rest. The huge tensors wait for the suite, whose workers hold memory too.
    queues = [
        [
            ("suite", [*pytest, "-m", "gpu and not exhaustive", "--numprocesses=auto", "--maxprocesses=12"], {}, 340),
            ("huge", [*pytest, "-m", "huge"], {}, 100),
        ],
        [(tool, sanitized(tool), uncached, 220) for tool in ("memcheck", "racecheck")],
    ]
    rows: list[list[str]] = []
    reporting = threading.Lock()

    def work(steps: list[Any]) -> None:
        for name, command, variables, seconds in steps:
            verdict = _run_logged(command, variables, 10 * seconds if rehearsal else seconds, archive, name)
            lines = (archive.folder / f"{name}.log").read_text(errors="replace").strip().splitlines() or [""]
            with reporting:
                print(f"--- {name}: {verdict}", *lines[-(1 if verdict == "passed" else 25) :], sep="\n", flush=True)
                rows.append([name, verdict, lines[-1]])
                page = f"# Tests on {rig.gpu.name}\n\n{for_markdown((['step', 'result', 'last line'], rows))}\n"
                (archive.folder / "tests.md").write_text(page, encoding="utf-8")
                archive.save()

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, queues))
    return all(verdict == "passed" for _, verdict, _ in rows)


def _run_logged(command: list[str], variables: dict[str, str], seconds: int, archive: Archive, name: str) -> str:
    environment = {
        **os.environ,
        "PYTHONPATH": str(CHECKOUT),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        **variables,
    }
    if "PYTHONPATH" in os.environ:
        environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    with (archive.folder / f"{name}.log").open("wb") as log:
        if not shutil.which(command[0]):
            return f"{command[0]} is not installed"
        process = subprocess.Popen(
            command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            # pytest prints the failures so far when it is interrupted.
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return f"stopped after {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def tune(rig: Rig, archive: Archive) -> bool:
    jobs, seconds = recipes.load(RECIPE), WORK_SECONDS
    if isinstance(rig, StandIn):
        jobs = list({job.op: job._replace(shape=OPS[job.op].cases[job.case].shape) for job in reversed(jobs)}.values())
        seconds = REHEARSAL_SECONDS

    def progress(stage: str, done: int, total: int) -> None:
        if stage == "Timing":
            archive.save()

    with mock.patch.dict(os.environ, TKERNELS_CACHE_DIR=str(archive.folder / "table")):
        record = sweep.run(jobs, rig, seconds, archive.folder / "record", progress)
    print(sweep_summary.for_console(record))
    statuses = {candidate.status for outcome in record.outcomes for candidate in outcome.candidates}
    return record.table is not None and not statuses & {"crashed", "wrong"}


def bench(rig: Rig, archive: Archive) -> bool:
    jobs = benchmark.plan_jobs(list(OPS.values()), rig, quick=False)
    deadline = time.monotonic() + WORK_SECONDS
    if isinstance(rig, StandIn):
        largest_first = sorted(
            benchmark.plan_jobs(list(OPS.values()), None, quick=True), key=lambda job: -math.prod(job.shape)
        )
        jobs, deadline = list({(job.op.name, job.workload): job for job in largest_first}.values()), math.inf
    # The winners of a sweep that ran just before are the configurations that would ship.
    swept = archive.folder.parent / "swept"
    if (sweep_archive := archive.path.with_name("sweep.zip")).exists():
        shutil.unpack_archive(sweep_archive, swept)
    cache = mock.patch.dict(os.environ, TKERNELS_CACHE_DIR=str(swept / "table"))
    with cache, contextlib.closing(benchmark.run(jobs, rig)) as reports:
        for report in reports:
            report.save(archive.folder / "results.json")
            archive.save()
            if time.monotonic() > deadline:
                break
    summary.write_page(report, archive.folder)
    print(summary.for_console(report))
    return all(run.status == "ok" for result in report.results for run in result.runs if run.implementation == OURS)


STAGES: dict[str, Callable[[Rig, Archive], bool]] = {"tests": tests, "sweep": tune, "bench": bench}
