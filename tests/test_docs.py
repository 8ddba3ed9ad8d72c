import doctest
import re

import pytest
import torch

import tkernels as tk
from tests.support import ROOT
from tkernels.ops.catalog import OPS

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "autotune" / "README.md",
    ROOT / "perf_reports" / "README.md",
]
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
    assert set(OPS) == set(tk.__all__) - {"GroundTruth", "configure", "distributed", "fused", "nn"}
    assert {op.name for op in OPS.values() if op.fused} == set(tk.fused.__all__)
    # These two match before they compute their op's loss, and are tested with the detection ops.
    matching = {"RetinaNetLoss", "SSDLoss"}
    assert {op.module.__name__ for op in OPS.values() if op.module} == set(tk.nn.__all__) - matching


def test_the_readme_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    torch.testing.assert_close(names["grad"], names["scores"].grad)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
