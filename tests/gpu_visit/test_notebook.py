"""The notebook for a free GPU. `make rehearse` runs its cells, with the stand-in for the GPU."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts.gpu_visit import archive
from scripts.gpu_visit.testing import REHEARSAL
from tests.support import ROOT
from tkernels.perf.results import Report

NOTEBOOK = json.loads((ROOT / "examples" / "measure_on_a_free_gpu.ipynb").read_text("utf-8"))
CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
ADDRESS, *LINES = [line.strip() for cell in CELLS for line in cell["source"] if line.strip()]


def test_it_holds_no_output_no_address_and_no_logic():
    assert [(cell["outputs"], cell["execution_count"]) for cell in CELLS] == [([], None)] * len(CELLS)
    assert (ADDRESS, "://" in json.dumps(NOTEBOOK)) == ('REPOSITORY = ""', False)
    statements = ast.parse("\n".join(line for line in LINES if line[0] not in "!%")).body
    assert {type(statement) for statement in statements} == {ast.ImportFrom, ast.Expr}


@pytest.fixture
def repository(tmp_path):
    """The working tree, which may differ from the last commit."""
    folder = tmp_path / "a repository"
    for name in ("scripts", "tests", "tkernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email= commit --no-gpg-sign --message test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.skipif(not os.environ.get(REHEARSAL), reason="`make rehearse` runs it")
def test_its_cells_show_the_plots_and_leave_an_archive(repository, tmp_path, monkeypatch):
    def run(command):
        """Nothing is installed, and one op stands for all."""
        more = "--dry-run --no-deps" * ("pip install" in command) + "--rehearse --op hinge_loss" * (
            "visit run" in command
        )
        words = shlex.split(f"{command} {more}".format(REPOSITORY=repository))
        subprocess.run([sys.executable if word == "python" else word for word in words], check=True)

    def read(filename):
        return Path(filename).read_bytes()

    shown, names = [], {}
    monkeypatch.setitem(
        sys.modules, "IPython.display", SimpleNamespace(Image=read, Markdown=read, display=shown.append)
    )
    monkeypatch.chdir(tmp_path)
    for line in LINES:
        if line.startswith("%cd "):
            monkeypatch.chdir(line.removeprefix("%cd "))
        elif line[0] in "!%":
            run(line[1:] if line[0] == "!" else f"python -m {line[1:]}")
        else:
            exec(line, names)

    tests, *pictures = shown
    assert b"| passed " in tests
    assert [picture[:4] for picture in pictures] == [b"\x89PNG"] * 3
    manifest = archive.unpack(tmp_path / "checkout" / "visit" / "headline.zip", tmp_path / "unpacked")
    timed = {run.implementation for result in Report.load(tmp_path / "unpacked").results for run in result.whole_runs}
    assert (manifest.rehearsal, timed >= {"tkernels", "eager", "torch.compile"}) == (True, True)
