"""A process that may die. A wild access poisons a CUDA context for good, and a compiler can crash outright."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar, cast

from tkernels.perf.text import first_line
from tkernels.tuning.race import CandidateCrashError

T = TypeVar("T")

PATIENCE_SECONDS = 120


class Worker:
    """Runs one call at a time. After any failure, the next call gets a new process."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        process, pipe = self._running or self._start()
        try:
            pipe.send((function, arguments))
            succeeded, result = (
                pipe.recv() if pipe.poll(PATIENCE_SECONDS) else (False, f"no answer in {PATIENCE_SECONDS} s")
            )
        except (EOFError, OSError):
            process.join()
            succeeded = False
            result = f"its process died with status {process.exitcode}"
        if not succeeded:
            self.stop()
            raise CandidateCrashError(result)
        return cast(T, result)

    def stop(self) -> None:
        if self._running:
            process, pipe = self._running
            self._running = None
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        try:
            ours.recv()
        except (EOFError, OSError):
            raise RuntimeError(
                'a worker could not start; a script must tune under `if __name__ == "__main__":`'
            ) from None
        self._running = process, ours
        return self._running


def _serve(pipe: Connection) -> None:
    # Ctrl-C is for the parent, which saves its results and then ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipe.send("ready")
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, function(*arguments)))
        except Exception as error:
            pipe.send((False, first_line(error)))
