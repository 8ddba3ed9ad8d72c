import zipfile

import pytest

from scripts.gpu_visit import stages
from scripts.gpu_visit.archive import Archive
from scripts.gpu_visit.fake_timer import FakeGpuTimer
from scripts.gpu_visit.wheels import importing_from
from tests.tuning.timers import T4
from tkernels.catalog import OPS
from tkernels.perf import benchmark, provenance
from tkernels.perf.results import Report
from tkernels.tuning import recipes


def test_every_timed_target_has_a_job_before_any_has_a_second():
    jobs = benchmark.plan_jobs(list(OPS.values()), FakeGpuTimer(), quick=False)
    goals = [(op, goal) for op in OPS.values() for goal in op.goals]

    def serves(job, op, goal):
        return job.op.name == op.name and job.workload.name == goal.case and op.elements(job.shape) in goal.elements

    firsts = {next(index for index, job in enumerate(jobs) if serves(job, *each)) for each in goals}
    assert firsts == set(range(len(firsts)))
    has_goal = [any(serves(job, *each) for each in goals) for job in jobs]
    assert has_goal == sorted(has_goal, reverse=True)
    assert len(firsts) < sum(has_goal) < len(jobs)


def headline_jobs(timer):
    ops = [OPS[name] for name in stages.LANGUAGE_MODEL_OPS]
    return ops, stages.headline_jobs(benchmark.plan_jobs(ops, timer, quick=False), timer)


def test_the_headline_has_each_language_model_target_and_each_op_before_any_again(monkeypatch):
    monkeypatch.setattr(FakeGpuTimer, "free_bytes", lambda timer: 78 * 2**30)
    ops, jobs = headline_jobs(FakeGpuTimer())
    served = {(job.op.name, goal) for job in jobs for goal in benchmark.goals_of(job) if goal.passes in job.passes}
    assert served == {(op.name, goal) for op in ops for goal in op.goals}
    assert tuple(job.op.name for job in jobs[: len(ops)]) == stages.LANGUAGE_MODEL_OPS
    assert all(benchmark.goals_of(job) for job in jobs)


def test_on_a_small_gpu_each_op_of_the_headline_starts_with_a_job_that_fits():
    ops, jobs = headline_jobs(T4())
    assert [benchmark.fits(job, T4()) for job in jobs[: len(ops)]] == [True] * len(ops)
    assert not all(benchmark.fits(job, T4()) for job in jobs)


def test_a_first_visit_ends_within_15_minutes_and_sweeps_the_language_models_first():
    assert stages.STAGES["headline"].alarm_seconds + stages.STAGES["sweep"].alarm_seconds < 15 * 60
    assert {job.op for job in recipes.load(stages.RECIPE) if job.turn < 2} == set(stages.LANGUAGE_MODEL_OPS)


def test_bench_warns_of_heuristics_and_resumes_unless_the_code_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("tkernels.perf.plots.draw", lambda report, folder: [])
    measured = []
    monkeypatch.setattr(benchmark, "_measure", lambda job, blank, timer: measured.append(job.op.name) or blank)

    def run(*names):
        measured.clear()
        with Archive("bench", FakeGpuTimer(), tmp_path) as archive:
            with pytest.warns(UserWarning, match="no table .* is filed, so these are the heuristics' times"):
                assert stages.bench(FakeGpuTimer(), archive, [OPS[name] for name in names], 1)
            assert {result.op for result in Report.load(archive.folder).results} == set(names)
        return set(measured)

    assert run("mean") == {"mean"}
    assert run("mean", "nll_loss") == {"nll_loss"}
    assert run("mean", "nll_loss") == set()
    monkeypatch.setattr(provenance, "source_digest", lambda: "edited")
    assert run("mean", "nll_loss") == {"mean", "nll_loss"}


@pytest.mark.parametrize("milliseconds", [0.01, 31, 500])
def test_a_slow_step_gets_ten_samples_too(milliseconds, monkeypatch):
    timer, samples = FakeGpuTimer(), []

    def do_bench(step, *, warmup, rep, return_mode):
        taken = [milliseconds] * max(int(rep / milliseconds), 1)
        samples.extend(taken)
        return taken

    monkeypatch.setattr(timer, "do_bench", do_bench)
    assert timer.device_us(lambda: None).median == pytest.approx(1e3 * milliseconds)
    assert 10 <= len(samples) <= max(60 / milliseconds, 12)


def test_a_peer_comes_from_its_wheel_and_the_report_names_its_version(tmp_path):
    wheel = tmp_path / "liger_kernel-9.9-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as packed:
        packed.writestr("a_carried_peer.py", "ANSWER = 42")
        packed.writestr("liger_kernel-9.9.dist-info/METADATA", "Name: liger_kernel\nVersion: 9.9")
    with importing_from([wheel]):
        assert __import__("a_carried_peer").ANSWER == 42
        assert provenance.benchmark_versions()["liger-kernel"] == "9.9"
    wheel.write_text("a page that says 404")
    with pytest.raises(ValueError, match="is not a wheel"), importing_from([wheel]):
        pass


def test_the_shipped_recipe_has_real_heads():
    heads = {job.shape[1:] for job in recipes.load(stages.RECIPE, ["linear_cross_entropy"])}
    assert {classes for _, classes in heads} == {32000, 50257, 128256, 151936, 256000, 262144}
    assert all(768 <= hidden <= 4096 for hidden, _ in heads)
