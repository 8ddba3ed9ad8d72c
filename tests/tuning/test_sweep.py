"""Whole sweeps, with real worker processes and real compiles, on the stand-in's clock."""

import json
import multiprocessing
import re
import shutil
import time
from types import SimpleNamespace

import pytest
import torch

from scripts.gpu_visit.fake_timer import FAKE_GPU, FakeGpuTimer
from tests.cli.support import tkernels
from tests.support import ROOT
from tests.tuning.timers import T4, Faulty
from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans
from tkernels.offline.compiler import TARGETS
from tkernels.perf.results import Spread
from tkernels.tuning import summary, sweep, tune, worker
from tkernels.tuning.race import CandidateCrashError
from tkernels.tuning.recipes import Job
from tkernels.tuning.record import Record

NEGATIVES = Job("target_assign", "negatives", torch.float32, (2, 37, 4))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sweep, "MAX_COMPILERS", 1)
    yield tmp_path / "cache"
    forget_plans()


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text('ops = "target_assign"\ncases = "negatives"\nshapes = [[2, 37, 4]]')
    return tmp_path / "recipe.toml"


@pytest.mark.slow
def test_a_sweep_outlives_its_candidates_resumes_and_feeds_explain(cache, recipe, tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if stage == "Timing":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep.run([NEGATIVES], Faulty(), None, tmp_path / "out", interrupt)
    matches, negatives = Record.load(tmp_path / "out" / "sweep.json").outcomes
    assert (matches.winner is not None, negatives.winner) == (True, None)

    # Resumed through the command line, with the first key's candidates out of reach.
    monkeypatch.setattr("tkernels.tuning.api.local_timer", Faulty)
    raced = []
    monkeypatch.setattr(
        sweep, "race", lambda outcome, race=sweep.race, **how: (raced.append(outcome.kernel), race(outcome, **how))
    )
    output = tkernels("tune", "--recipe", recipe, "--out", tmp_path / "out").output
    record = Record.load(tmp_path / "out" / "sweep.json")
    assert (raced, record.outcomes[0]) == (["assign_negatives"], matches)

    fates = {candidate.name: (candidate.status, candidate.note) for candidate in record.outcomes[1].candidates}
    assert fates["BLOCK=512 num_warps=1"] == ("crashed", "RuntimeError: illegal memory access")
    assert fates["BLOCK=256 num_warps=4"] == ("crashed", "its process died with status 9")
    assert fates["BLOCK=512 num_warps=2"][0] == "wrong"
    assert re.search(r"assign_negatives .* BLOCK=1024 num_warps=16 +1\.\d\dx", output)
    assert (tmp_path / "out" / "assign_negatives.png").read_bytes()[:4] == b"\x89PNG"

    stored = json.loads((cache / record.table).read_text())["entries"]
    assert [entry["kernel"] for entry in stored] == ["assign_matches", "assign_negatives"]
    monkeypatch.setattr("tkernels.perf.timer.local_timer", FakeGpuTimer)
    explained = tkernels("explain", "target_assign", "--case", "negatives", "--shape", "2,40,4").output
    assert re.search(r"assign_negatives .* BLOCK=1024 num_warps=16 +user cache", explained)


@pytest.mark.slow
def test_screening_needs_neither_a_gpu_nor_linux_and_stores_no_winner(cache, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "MAX_COMPILERS", 2)
    monkeypatch.delattr("os.sched_getaffinity")
    monkeypatch.setattr("multiprocessing.get_context", {"spawn": multiprocessing.get_context("spawn")}.__getitem__)
    result = tkernels("tune", "--recipe", recipe, "--target", "sm_90", "--out", tmp_path / "out")
    assert result.exit_code == 0
    assert "Screened for sm_90, not timed" in result.output
    record = Record.load(tmp_path / "out" / "sweep.json")
    candidates = [candidate for outcome in record.outcomes for candidate in outcome.candidates]
    assert all(c.status in ("screened", "spills") and c.registers and c.device_us is None for c in candidates)
    assert ([outcome.winner for outcome in record.outcomes], cache.exists()) == ([None, None], False)


def test_a_spent_budget_leaves_candidates_unreached_and_stores_nothing(cache):
    record = sweep.run([NEGATIVES], FakeGpuTimer(), 1e-9, None, lambda *step: None)
    assert {candidate.status for outcome in record.outcomes for candidate in outcome.candidates} == {"not reached"}
    assert (record.table, tables.read(tables.user_table(FAKE_GPU))) == (None, {})


@pytest.mark.slow
def test_a_key_that_was_cut_short_is_swept_again_and_a_timed_record_is_spared(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(worker.Worker, "call", lambda self, function, *arguments: function(*arguments))
    job = Job("target_assign", "shared rows", torch.float32, (2, 37, 4))
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "race", lambda outcome, race=sweep.race, **how: race(outcome, **{**how, "deadline": 0}))
        (hurried,) = sweep.run([job], FakeGpuTimer(), None, None, lambda *step: None).outcomes
    (thorough,) = sweep.run([job], FakeGpuTimer(), None, tmp_path, lambda *step: None).outcomes
    assert (hurried.complete, thorough.complete) == (False, True)
    assert thorough.gain > hurried.gain
    with pytest.raises(ValueError, match="holds a sweep timed on a stand-in"):
        tune("target_assign", target="sm_90", out=tmp_path)


def test_a_second_sweep_into_one_folder_keeps_the_earlier_timings(tmp_path, cache):
    earlier = Record.load(ROOT / "tests" / "stored" / "sweep-1.json")
    earlier.gpu, earlier.outcomes[0].candidates[0].device_us = FAKE_GPU.name, Spread(2, 1, 3)
    earlier.save(tmp_path / "sweep.json")
    new = sweep.run([NEGATIVES], FakeGpuTimer(), 1e-9, tmp_path, lambda *step: None)
    assert Record.load(tmp_path / "sweep.json").outcomes == [*new.outcomes, earlier.outcomes[0]]
    assert f"{earlier.outcomes[0].kernel}.png" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_a_cache_that_cannot_be_written_is_refused_before_the_work(cache):
    cache.write_text("a file, where a folder should be")
    with pytest.raises(ValueError, match=f"cannot write to {cache}"):
        sweep.run([NEGATIVES], FakeGpuTimer(), None, None, lambda *step: pytest.fail("the work began"))


def test_a_small_old_gpu_sweeps_what_fits_in_float16_and_names_the_rest(monkeypatch):
    monkeypatch.setattr("tkernels.tuning.api.local_timer", T4)
    swept = []
    monkeypatch.setattr(sweep.tasks, "discover", lambda jobs, gpu: swept.extend(jobs) or {})
    record = tune("linear_cross_entropy")
    assert {(job.dtype, job.shape[1]) for job in swept} == {(torch.float16, 768), (torch.float16, 1024)}
    assert "Skipped: linear_cross_entropy at shape [4096, 3584, 256000] needs about" in summary.for_console(record)
    tune("linear_cross_entropy", shapes=[(8, 8, 8)], dtypes="bf16")
    assert swept[-1].dtype == torch.bfloat16


def test_an_earlier_sweep_of_a_recipe_has_all_the_time_before_a_later_one_starts(tmp_path, monkeypatch):
    (tmp_path / "recipe.toml").write_text("shapes = [[8]]\n[[sweep]]\nops = 'mean'\n[[sweep]]\nops = 'gammainc'")
    steps = []
    monkeypatch.setattr(sweep, "_screen", lambda worker, task, *_: steps.append((task.job.op, None)))
    monkeypatch.setattr(
        sweep, "race", lambda outcome, check, deadline, **_: steps.append((check.args[1].job.op, deadline))
    )
    monkeypatch.setattr(sweep, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("tkernels.tuning.api.local_timer", FakeGpuTimer)
    tune(recipe=tmp_path / "recipe.toml", budget=100)
    names = [name for name, _ in steps]
    assert steps[names.index("gammainc") - 1] == ("mean", 100)
    assert "mean" not in names[names.index("gammainc") :]


def test_a_screening_adds_to_one_for_its_target_and_sets_another_targets_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "write_page", lambda record, folder: None)
    stored = shutil.copy(ROOT / "tests" / "stored" / "sweep-1.json", tmp_path / "sweep.json")
    (old,) = Record.load(stored).outcomes
    for target, place in (("sm_90", stored), ("sm_75", tmp_path / "earlier" / "1" / "sweep.json")):
        sweep.run([NEGATIVES], TARGETS[target], 1e-9, tmp_path, lambda *step: None)
        assert old in Record.load(place).outcomes
    assert old not in Record.load(stored).outcomes


def test_a_sweep_of_which_nothing_fits_is_refused_before_anything_is_allocated():
    with pytest.raises(ValueError, match=r"mean at shape \[1099511627776\] needs about .* GiB .* has 1.0 GiB free"):
        sweep.run([Job("mean", "whole", torch.float32, (2**40,))], FakeGpuTimer(), None, None, lambda *step: None)


def test_timing_without_a_gpu_points_to_screening(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=r"timing needs a GPU.* --target sm_90"):
        tune("mean")


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced(monkeypatch):
    with worker.Worker() as process:
        with monkeypatch.context() as patch:
            patch.setattr(worker, "PATIENCE_SECONDS", 0.1)
            with pytest.raises(CandidateCrashError, match="no answer"):
                process.call(time.sleep, 60)
        assert process.call(abs, -1) == 1


def test_a_record_of_version_1_opens():
    record = Record.load(ROOT / "tests" / "stored" / "sweep-1.json")
    assert (record.target, record.outcomes[0].candidates[0].status) == ("sm_90", "screened")
