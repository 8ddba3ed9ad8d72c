import re
import runpy

import pytest
import torch

from tests.integrations.transformers.support import transformers
from tests.support import ROOT
from tkernels import lm_head


def survey(monkeypatch, folder, *model_types):
    """The exit status and the page."""
    page = folder / "table.md"
    monkeypatch.setattr("sys.argv", ["survey_transformers.py", *model_types, "--out", str(page)])
    verbosity = transformers.logging.get_verbosity()
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "scripts" / "survey_transformers.py"), run_name="__main__")
    transformers.logging.set_verbosity(verbosity)
    return stop.value.code, page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_page_gives_each_verdict(monkeypatch, tmp_path):
    status, page = survey(monkeypatch, tmp_path, "cohere", "marian", "prophetnet", "xmod")
    assert status == 0
    causal, seq2seq, masked = page.split("\n## ")[1:]
    assert "**Fused: scale.**\n`cohere`" in causal
    assert "**Fused: plain.**\n`marian`" in causal
    assert "**Fused: bias.**\n`marian`" in seq2seq
    assert re.search(r"\*\*Refused: .+\n`prophetnet`", causal)
    assert "**Untested.**\n`xmod`" in masked
    assert "| causal | 4 | 3 | 2 (67%) | 1 | 0 |" in page


@pytest.mark.parametrize(("model_type", "dropped"), [("cohere", "logit_scale"), ("marian", "linear_bias")])
def test_a_wrong_loss_fails_the_survey(model_type, dropped, monkeypatch, tmp_path):
    right = lm_head.linear_cross_entropy

    def wrong(*args, **kwargs):
        del kwargs[dropped]
        return right(*args, **kwargs)

    monkeypatch.setattr(lm_head, "linear_cross_entropy", wrong)
    status, page = survey(monkeypatch, tmp_path, model_type)
    assert status == 1
    assert "**Differs: loss by" in page


@pytest.mark.exhaustive
def test_nine_in_ten_model_types_are_fused_and_none_differs(monkeypatch, tmp_path):
    status, page = survey(monkeypatch, tmp_path)
    assert status == 0
    rows = re.findall(r"^\| [\w-]+ \| (\d+) \| (\d+) \| (\d+) \(", page, re.MULTILINE)
    causal, *others = (torch.tensor([int(count) for count in row]) for row in rows)
    assert len(others) == 3
    # The manual's table speaks for the version that it names.
    manual = (ROOT / "docs/transformers-models.md").read_text(encoding="utf-8")
    if f"with transformers {transformers.__version__} " in manual:
        assert page.partition("\n## ")[2] == manual.partition("\n## ")[2]
    # Many image-text models cannot take text alone.
    for (known, run, fused), share_that_runs in ((causal, 0.8), (sum(others), 0.7)):
        assert run >= share_that_runs * known
        assert fused >= 0.9 * run
