"""`make rehearse` runs the stages themselves. These archives are built by hand, and filed into a scratch folder."""

import dataclasses
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from scripts.gpu_visit import filing, stages
from scripts.gpu_visit.archive import Archive
from scripts.gpu_visit.fake_timer import FAKE_GPU, FakeGpuTimer
from scripts.gpu_visit.testing import Step, run_logged
from tests.support import ROOT
from tkernels.launcher import tables
from tkernels.launcher.plan import Gpu
from tkernels.perf import provenance
from tkernels.perf.results import Report
from tkernels.tuning.record import Record

CARD = SimpleNamespace(gpu=Gpu("Test Card 1", 1), device=torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])


def archive_of(stage, timer, out, gpu=CARD.gpu.name):
    with Archive(stage, timer, out) as archive:
        if stage in ("tests", "headline"):
            (archive.folder / "tests.md").write_text("passed")
        if stage in ("bench", "headline"):
            report = Report.load(ROOT / "tests" / "stored" / "results-1.json")
            dataclasses.replace(report, gpu=gpu, commit=None).save(archive.folder / "results.json")
        if stage == "sweep":
            record = Record.load(ROOT / "tests" / "stored" / "sweep-1.json")
            record.gpu, record.outcomes[0].winner = gpu, 1
            (archive.folder / "record").mkdir()
            record.save(archive.folder / "record" / "sweep.json")
    return archive.path


def test_archives_land_in_their_places(tmp_path):
    archives = [archive_of(stage, CARD, tmp_path / "out") for stage in stages.STAGES]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(f"{x}.zip" for x in stages.STAGES)
    filing.file_all(archives, tmp_path)
    reports, files = tmp_path / "perf_reports" / "test-card-1", {"README.md", "results.json", "tests.md"}
    assert {path.name for path in reports.iterdir()} == {*files, "headline"}
    assert {path.name for path in (reports / "headline").iterdir()} == files
    assert Report.load(tmp_path / "perf_reports" / "test-card-1").commit == provenance.commit()
    (outcome,) = Record.load(tmp_path / "autotune" / "test-card-1" / "sweep.json").outcomes
    (table,) = (tmp_path / tables.SHIPPED.relative_to(ROOT)).iterdir()
    assert table.name == tables.search_path(CARD.gpu)[1][1].name
    assert [entry["config"] for entry in json.loads(table.read_text())["entries"]] == [outcome.candidates[1].config]


@pytest.mark.parametrize("stage", stages.STAGES)
def test_a_rehearsal_is_never_filed_and_holds_back_the_rest(tmp_path, stage):
    archives = [archive_of("tests", CARD, tmp_path / "real"), archive_of(stage, FakeGpuTimer(), tmp_path / "rehearsed")]
    with pytest.raises(ValueError, match="is from a rehearsal"):
        filing.file_all(archives, tmp_path / "repository")
    assert not (tmp_path / "repository").exists()


@pytest.mark.parametrize("stage", ["sweep", "bench"])
def test_the_stand_ins_figures_are_refused_under_any_manifest(tmp_path, stage):
    with pytest.raises(ValueError, match="is from a rehearsal"):
        filing.file_all([archive_of(stage, CARD, tmp_path, gpu=FAKE_GPU.name)], tmp_path)


def test_a_stage_that_dies_leaves_its_archive_and_an_empty_one_is_refused(tmp_path):
    with pytest.raises(KeyError), Archive("bench", CARD, tmp_path):
        raise KeyError
    with pytest.raises(ValueError, match=r"bench\.zip is not a stage's archive with results"):
        filing.file_all([tmp_path / "bench.zip"], tmp_path)


@pytest.mark.parametrize(
    ("command", "seconds", "verdict"),
    [
        ([sys.executable, "-c", "raise SystemExit(1)"], 60, "failed"),
        ([sys.executable, "-c", "import time; time.sleep(60)"], 1, "stopped after 1 s"),
        (["no-such-tool"], 60, "no-such-tool is not installed"),
    ],
)
def test_a_test_step_that_goes_wrong_is_reported(tmp_path, command, seconds, verdict):
    with Archive("tests", CARD, tmp_path) as archive:
        assert run_logged(Step("step", command, seconds), archive) == verdict


def test_a_second_run_starts_afresh_and_keeps_the_firsts_archive(tmp_path):
    first = archive_of("headline", CARD, tmp_path).read_bytes()
    with Archive("headline", CARD, tmp_path) as archive:
        assert [path.name for path in archive.folder.iterdir()] == ["manifest.json"]
    assert (tmp_path / "earlier" / "1" / "headline.zip").read_bytes() == first


def test_a_file_that_is_no_archive_is_not_overwritten(tmp_path):
    (tmp_path / "bench.zip").write_text("mine")
    with pytest.raises(ValueError, match=r"bench\.zip is not a stage's archive"):
        Archive("bench", CARD, tmp_path)
    assert (tmp_path / "bench.zip").read_text() == "mine"
