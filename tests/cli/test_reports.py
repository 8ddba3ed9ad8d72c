"""`tkernels bench` and `tkernels plot`."""

import json
import re

import pytest
import torch

from tests.cli.support import tkernels
from tests.support import ROOT
from tkernels.ops.catalog import OPS
from tkernels.perf import benchmark
from tkernels.perf.results import Report

# Stored by the release that introduced the format. It must open in every later one.
VERSION_1 = ROOT / "tests" / "stored" / "results-1.json"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(benchmark, "QUICK_COUNTED", (4096,))
    return lambda *words: tkernels("bench", "--quick", "--out", tmp_path / "new", *words)


def pictures(folder):
    names = re.findall(r"\]\((.*\.png)\)", (folder / "README.md").read_text(encoding="utf-8"))
    return {name: (folder / name).read_bytes() for name in names}


@pytest.mark.parametrize("names", [["mean", "linear_cross_entropy"], pytest.param([], marks=pytest.mark.slow)])
def test_bench_without_a_gpu_writes_a_counted_report_that_plot_draws_again(bench, tmp_path, names):
    result = bench(*names)
    assert result.exit_code == 0
    assert "Counted, not timed" in result.output
    report = Report.load(tmp_path / "new")
    assert (report.kind, report.versions["torch"]) == ("counted", torch.__version__)
    assert {result.op for result in report.results} == set(names or OPS)
    assert {run.status for result in report.results for run in result.runs} <= {"ok", "unsupported", "absent"}
    assert tkernels("plot", tmp_path / "new" / "results.json", "--out", tmp_path / "again").exit_code == 0
    assert pictures(tmp_path / "again") == pictures(tmp_path / "new")
    assert [content[:4] for content in pictures(tmp_path / "new").values()] == [b"\x89PNG"] * 7


def test_compare_lists_regressions_and_sets_the_exit_status(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])
    bench("hinge_loss")
    assert "would overwrite" in bench("hinge_loss", "--compare", tmp_path / "new" / "results.json").output
    path = (tmp_path / "new" / "results.json").rename(tmp_path / "old.json")
    result = bench("hinge_loss", "--compare", path)
    assert (result.exit_code, "Compared 6 runs" in result.output) == (0, True)

    stored = json.loads(path.read_text())
    stored["results"][0]["runs"][0]["counts"]["launches"] = 1
    path.write_text(json.dumps(stored))
    result = bench("hinge_loss", "--compare", path)
    assert result.exit_code == 1
    assert "float32, 4096, forward+backward: launches rose from 1 to 2" in result.output
    assert "shares no workload" in bench("target_assign", "--compare", path).output


def test_a_wrong_answer_of_ours_sets_the_exit_status(bench, monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])
    monkeypatch.setattr("tkernels.ops.mean.reference.wide_mean", lambda input, options: input.sum(options.dims))
    result = bench("mean")
    assert result.exit_code == 1
    assert "mean: whole, float32, forward: differs" in result.output


def test_a_readme_that_is_not_a_report_is_spared(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for command in (["bench"], ["tune"], ["plot", VERSION_1]):
        assert "would overwrite" in tkernels(*command, "--out", tmp_path).output
    assert "cannot write to" in tkernels("bench", "--out", tmp_path / "README.md").output
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "results.json").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert Report.load(tmp_path) == Report.load(VERSION_1)
    assert Report.load(tmp_path).results[0].runs[1].counts.launches == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "its format version is 2, and this release reads 1"),
        ('"launches": 2', '"launches": "2"', "'launches' cannot be '2'"),
        ('"passes": "fused"', '"passes": "fusd"', "has no floor for the passes 'fusd'"),
        ('"kind": "counted"', '"kind": "timed"', "a timed report has ceilings and times"),
        ("    4096\n", "    0\n", "has no elements"),
        ('"gpu"', '"card"', "'gpu' is missing"),
        ('"results": [', '"results": ', "line"),
    ],
)
def test_a_damaged_results_file_is_named_with_the_cause(tmp_path, old, new, cause):
    (tmp_path / "results.json").write_text(VERSION_1.read_text().replace(old, new))
    result = tkernels("plot", tmp_path)
    assert result.exit_code == 2
    assert re.search(f"results.json as a report: .*{cause}", result.output)


def test_names_from_a_file_stay_text(tmp_path):
    (tmp_path / "results.json").write_text(VERSION_1.read_text().replace("float labels", r"$\\bad{$ | <b>[x](y)"))
    assert tkernels("plot", tmp_path).exit_code == 0
    assert r"\$\\bad{\$ \| \<b\>\[x\](y)" in (tmp_path / "README.md").read_text(encoding="utf-8")
