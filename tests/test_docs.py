import doctest
import re
import runpy
import shlex
from unittest.mock import create_autospec

import pytest
import torch
import typer

import tkernels as tk
from scripts import write_api_reference
from tests.cli.support import tkernels
from tests.support import ROOT, require_model, tier
from tkernels.catalog import OPS
from tkernels.cli import app
from tkernels.tuning import tune

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "autotune" / "README.md",
    ROOT / "perf_reports" / "README.md",
]
SLOW_PAGES = ("README.md", "custom-losses.md", "detection.md", "transformers.md")
FUNCTIONS = [
    tk.configure,
    tk.GroundTruth.from_lists,
    *(op.function for op in OPS.values()),
    *(op.fused for op in OPS.values() if op.fused),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_docstring_examples(function, interpreted):
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, {"tk": tk, "torch": torch}, function.__name__, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_every_public_op_is_in_the_catalog():
    records = {"GroundTruth", "LinearTeacher", "TokenStats", "TopKTeacher"}
    assert set(OPS) == set(tk.__all__) - records - {
        "configure",
        "custom",
        "distributed",
        "fused",
        "nn",
        "patch",
        "unpatch",
    }
    assert {op.name for op in OPS.values() if op.fused} == set(tk.fused.__all__)
    # These take records that the catalog's flat arguments lack, and are tested with their families.
    others = {"DETRLoss", "LMHead", "LinearDistillLoss", "RetinaNetLoss", "SSDLoss"}
    assert {op.module.__name__ for op in OPS.values() if op.module} == set(tk.nn.__all__) - others


def blocks(language):
    found = [(page, re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)) for page in PAGES]
    return [(page, code) for page, code in found if code]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page.name, marks=tier(quick=page.name not in SLOW_PAGES))
        for page, code in blocks("python")
    ],
)
def test_each_pages_python_runs_without_a_warning(code, tmp_path, monkeypatch, recwarn):
    for model in re.findall(r'from_pretrained\("(.*?)"', "".join(code)):
        require_model(model)
    # The tuning page's call needs a GPU, or a stand-in for one.
    monkeypatch.setattr("tkernels.tuning.tune", create_autospec(tune))
    monkeypatch.chdir(tmp_path)
    # Triton reads a kernel's source from its file.
    (tmp_path / "page.py").write_text("\n".join(code), encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")
    ours = (str(ROOT / "tkernels"), str(tmp_path))
    assert [str(warning.message) for warning in recwarn if warning.filename.startswith(ours)] == []


@pytest.mark.parametrize(
    "words",
    [
        shlex.split(line, comments=True)[1:]
        for _, code in blocks("sh")
        for line in "".join(code).splitlines()
        if re.match(r"(\.venv/bin/)?tkernels ", line)
    ],
    ids=" ".join,
)
def test_each_command_line_parses_and_those_that_only_print_run(words):
    name, *rest = words
    context = typer.main.get_command(app).commands[name].make_context(name, rest)
    assert set(context.params.get("ops") or ()) <= set(OPS)
    if name == "explain":
        assert tkernels(*words).exit_code == 0


def test_each_example_is_run_by_a_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert [path.name for path in ROOT.glob("examples/*.py") if path.stem not in tests] == []


def test_the_api_reference_is_current():
    assert write_api_reference.PAGE.read_text("utf-8") == write_api_reference.page()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
