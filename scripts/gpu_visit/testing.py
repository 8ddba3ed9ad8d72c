"""Run parts of the test suite as steps, each with a deadline, a log and a row in the archive's tests.md."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from scripts.gpu_visit.archive import Archive
from tkernels.perf.provenance import CHECKOUT
from tkernels.perf.text import for_markdown

# Tells tests/gpu to run on the stand-in, where it would otherwise skip.
REHEARSAL = "GPU_VISIT_REHEARSAL"


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: int
    variables: Mapping[str, str] = {}


def pytest(*words: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", *words]


def run_queues(queues: Sequence[Sequence[Step]], archive: Archive, patience: float) -> bool:
    """The queues run side by side. Returns whether every step passed."""
    rows: list[list[str]] = []
    reporting = threading.Lock()

    def work(steps: Sequence[Step]) -> None:
        for step in steps:
            verdict = run_logged(step._replace(seconds=round(patience * step.seconds)), archive)
            lines = (archive.folder / f"{step.name}.log").read_text(errors="replace").strip().splitlines() or [""]
            with reporting:
                shown = lines[-(1 if verdict == "passed" else 25) :]
                print(f"--- {step.name}: {verdict}", *shown, sep="\n", flush=True)
                rows.append([step.name, verdict, lines[-1]])
                table = for_markdown((["step", "result", "last line"], rows))
                page = f"# Tests on {archive.manifest.gpu}\n\n{table}\n"
                (archive.folder / "tests.md").write_text(page, encoding="utf-8")
                archive.save()

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, queues))
    return all(verdict == "passed" for _, verdict, _ in rows)


def run_logged(step: Step, archive: Archive) -> str:
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", **step.variables}
    seconds = step.seconds
    if archive.manifest.rehearsal:
        environment[REHEARSAL] = "1"
        seconds = 10 * seconds
    with (archive.folder / f"{step.name}.log").open("wb") as log:
        if not shutil.which(step.command[0]):
            return f"{step.command[0]} is not installed"
        process = subprocess.Popen(
            step.command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, start_new_session=True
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
