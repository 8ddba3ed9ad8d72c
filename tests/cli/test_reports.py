"""`tkernels bench` and `tkernels plot`."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.cli.support import tkernels
from tests.support import ROOT
from tkernels.catalog import OPS
from tkernels.perf import benchmark, folders, plots, summary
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


@pytest.mark.parametrize("names", [["mean"], pytest.param([], marks=pytest.mark.exhaustive)])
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
    drawn = {name: content[:4] for name, content in pictures(tmp_path / "new").items()}
    assert drawn == dict.fromkeys(["traffic.png"] if names else ["traffic.png", "budgets.png"], b"\x89PNG")


def test_a_second_run_keeps_the_firsts_results_and_compare_lists_regressions(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])
    bench("hinge_loss")
    first, path = (tmp_path / "new" / "results.json").read_bytes(), tmp_path / "new" / "earlier" / "1" / "results.json"
    result = bench("hinge_loss", "--compare", tmp_path / "new" / "results.json")
    assert (result.exit_code, "Compared 6 runs" in result.output) == (0, True)
    assert (str(path) in result.output, path.read_bytes()) == (True, first)

    stored = json.loads(path.read_text())
    stored["results"][0]["runs"][0]["counts"]["launches"] = 1
    path.write_text(json.dumps(stored))
    result = bench("hinge_loss", "--compare", path)
    assert result.exit_code == 1
    assert "float32, 4096, forward+backward: launches rose from 1 to 2" in result.output
    assert json.loads(path.read_text()) == stored
    assert "shares no workload" in bench("target_assign", "--compare", path).output


def test_a_wrong_answer_of_ours_sets_the_exit_status(bench, monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])
    monkeypatch.setattr("tkernels.ops.mean.api._unrounded_mean", lambda input, options: input.sum(options.dims))
    result = bench("mean")
    assert result.exit_code == 1
    assert "mean: whole, float32, tkernels, forward: differs" in result.output


BENCH, PLOT, TUNE = ["bench", "mean", "--quick"], ["plot", VERSION_1], ["tune", "mean", "--target", "sm_90"]


@pytest.fixture
def no_work(monkeypatch):
    for name in ("perf.benchmark.run", "perf.plots.draw", "tuning.sweep._screen_all"):
        monkeypatch.setattr(f"tkernels.{name}", lambda *_: pytest.fail("the work began before the refusal"))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "README.md") for command in (BENCH, PLOT, TUNE)),
        (BENCH, "results.json"),
        (BENCH, "memory.png"),
        (PLOT, "traffic.png"),
        (TUNE, "sweep.json"),
        (TUNE, "row_means.png"),
    ],
)
def test_a_file_that_the_command_did_not_write_is_spared(tmp_path, command, name):
    (tmp_path / name).write_text('{"version": 1, "accuracy": 0.93}')
    result = tkernels(*command, "--out", tmp_path)
    assert (result.exit_code, f"would overwrite {tmp_path / name}" in result.output) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"version": 1, "accuracy": 0.93}']


def test_a_folder_of_ours_is_taken_again_even_with_pictures_that_its_page_no_longer_shows(tmp_path):
    assert tkernels(*PLOT, "--out", tmp_path).exit_code == 0
    assert {path.stem for path in tmp_path.glob("*.png")} <= set(plots.NAMES)
    (tmp_path / "README.md").unlink()
    summary.claim(tmp_path, with_results=True)
    summary.claim(shutil.copytree(ROOT / "perf_reports" / "counted", tmp_path / "released"), with_results=True)


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("command", [BENCH, PLOT, TUNE], ids=lambda command: command[0])
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path, command, monkeypatch):
    def denied(dir):
        raise PermissionError(13, "Permission denied")

    (tmp_path / "file").touch()
    assert f"cannot write to {tmp_path / 'file'}" in tkernels(*command, "--out", tmp_path / "file").output
    # Permissions would not stop a test that runs as root.
    monkeypatch.setattr(folders, "tempfile", SimpleNamespace(TemporaryFile=denied))
    result = tkernels(*command, "--out", tmp_path)
    assert (result.exit_code, result.output.strip()) == (2, f"tkernels: cannot write to {tmp_path}: Permission denied")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_saved_on_windows_read_the_same(tmp_path, encoding):
    (tmp_path / "results.json").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert Report.load(tmp_path) == Report.load(VERSION_1)
    assert Report.load(tmp_path).results[0].runs[1].counts.launches == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "its format version is 3, and this release reads 2"),
        ('"launches": 2', '"launches": "2"', "'launches' cannot be '2'"),
        ('"passes": "fused"', '"passes": "fusd"', "has no minimum traffic for the passes 'fusd'"),
        ('"kind": "counted"', '"kind": "timed"', "a timed report has peaks and times"),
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


@pytest.mark.slow
def test_bench_takes_a_shape_or_a_recipe_and_counts_a_large_one_on_meta_tensors(bench, tmp_path):
    result = bench("cross_entropy", "--shape", "4096,1000", "--dtype", "bf16")
    assert (result.exit_code, "rows = 4096, classes = 1000" in result.output) == (0, True)
    (found,) = Report.load(tmp_path / "new").results
    ours = found.find("tkernels", "forward+backward")
    assert (found.shape, found.few_rows, ours.counts.launches) == ((4096, 1000), (65, 1000), 3)
    assert (ours.counts.bytes / found.elements, ours.peak_bytes / found.elements) == pytest.approx((6, 2), abs=0.1)
    assert found.find("tkernels in place", "forward+backward").peak_bytes < 0.02 * found.elements

    (tmp_path / "mine.toml").write_text("ops = 'hinge_loss'\nshapes = [[99]]\noptions.squared = true")
    assert bench("--recipe", tmp_path / "mine.toml").exit_code == 0
    (found,) = Report.load(tmp_path / "new").results
    assert (found.case, found.find("torch op", "forward").status) == ("float labels, squared=True", "unsupported")
    assert "takes no others" in bench("--recipe", tmp_path / "mine.toml", "--dtype", "fp16").output
    assert "needs the name of its op" in bench("--shape", "99").output


def test_a_peer_that_the_interpreter_cannot_run_is_not_said_to_fail(bench, tmp_path):
    pytest.importorskip("liger_kernel")
    (tmp_path / "mine.toml").write_text("ops = 'cross_entropy'\nshapes = [[2, 9]]\noptions.softcap = 30.0")
    assert bench("--recipe", tmp_path / "mine.toml").exit_code == 0
    liger = Report.load(tmp_path / "new").results[0].find("Liger", "forward")
    assert (liger.status, "interpreter" in liger.note) == ("unsupported", True)
