"""Break the kernels and the host's code on purpose, in a copy of the checkout, and confirm that a test of CI notices.

Give words to run only the breakages whose file has one of them in its path.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The tests that interpret kernels, with the quickest and likeliest first.
SUITES = [
    f"tests/contract/test_{name}.py"
    for name in ("values", "gradients", "huge", "bad_input", "layouts", "torch_features")
]
LINEAR_HEAD = [f"tests/linear_head/test_{name}.py" for name in ("planner", "values", "schedules")]
COMPILED = ["tests/compiled/test_long_rows.py"]


def breakages() -> list[tuple[str, str, str, str]]:
    """Each file, the words that pick its tests, and the text to replace with its replacement."""
    listed = tomllib.loads(Path(__file__).with_name("breakages.toml").read_text(encoding="utf-8"))
    return [(file, entry["tests"], old, new) for file, entry in listed.items() for old, new in entry["changes"]]


def run_tests(copy: Path, words: str, log: Path) -> None:
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    with log.open("w") as sys.stdout:
        options = [
            "-qx",
            "--tb=no",
            "-m",
            "not (exhaustive or huge)",
            "-k",
            f"not reference and not compiles and ({words})",
        ]
        status = pytest.main([*options, *SUITES, "tests/ops", *LINEAR_HEAD, *COMPILED])
    sys.exit(status)


def main(wanted: list[str]) -> int:
    # A fork server has done the slow imports once, and has not imported tkernels.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "triton", "torchvision", "scipy.special"])
    unnoticed = 0
    with tempfile.TemporaryDirectory() as name:
        copy, log = Path(name) / "copy", Path(name) / "log"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build"))
        for file, words, old, new in breakages():
            if wanted and not any(word in file for word in wanted):
                continue
            path = copy / "tkernels" / file
            source = path.read_text(encoding="utf-8")
            path.write_text(source.replace(old, new, 1), encoding="utf-8")
            process = context.Process(target=run_tests, args=(copy, words, log))
            process.start()
            process.join()
            path.write_text(source, encoding="utf-8")
            failed = [line for line in log.read_text().splitlines() if line.startswith("FAILED")]
            if process.exitcode in (-signal.SIGABRT, -signal.SIGSEGV):
                failed.append("FAILED by a crash, as after a store out of bounds")
            unnoticed += not failed
            print(f"{file}: {old!r} -> {new!r}\n    {failed[0] if failed else 'NO TEST FAILED'}", flush=True)
    return unnoticed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
