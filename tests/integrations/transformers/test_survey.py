import re
import runpy

import pytest

import tkernels as tk
from tests.integrations.transformers.support import transformers
from tests.support import ROOT


def survey(monkeypatch, folder, *model_types):
    """The exit status and the page."""
    page = folder / "table.md"
    monkeypatch.setattr("sys.argv", ["survey_transformers.py", *model_types, "--out", str(page)])
    verbosity = transformers.logging.get_verbosity()
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "scripts" / "survey_transformers.py"), run_name="__main__")
    transformers.logging.set_verbosity(verbosity)
    return stop.value.code, page.read_text(encoding="utf-8")


def test_the_table_gives_each_verdict(monkeypatch, tmp_path):
    status, page = survey(monkeypatch, tmp_path, "cohere", "prophetnet", "xmod")
    assert status == 0
    assert "| fused | scale | 1 | `cohere` |" in page
    assert re.search(r"\| refused \| .+ \| 1 \| `prophetnet` \|", page)
    assert "| does not run |  | 1 | `xmod` |" in page


def test_a_wrong_loss_fails_the_survey(monkeypatch, tmp_path):
    right = tk.linear_cross_entropy
    monkeypatch.setattr(tk, "linear_cross_entropy", lambda *args, logit_scale, **kwargs: right(*args, **kwargs))
    status, page = survey(monkeypatch, tmp_path, "cohere")
    assert status == 1
    assert "1 differ" in page


@pytest.mark.slow
def test_nine_in_ten_model_types_are_fused_and_none_differs(monkeypatch, tmp_path):
    status, page = survey(monkeypatch, tmp_path)
    known, run, fused = map(
        int, re.search(r"Of (\d+) causal model types, (\d+) .*?(\d+) are fused", page, re.S).groups()
    )
    assert status == 0
    assert run >= 0.8 * known
    assert fused >= 0.9 * run
