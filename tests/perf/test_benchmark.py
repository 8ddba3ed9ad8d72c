import dataclasses
import re
from unittest.mock import Mock

import pytest
import torch

import tkernels as tk
from scripts.gpu_visit.fake_timer import FakeGpuTimer
from tests.emulator.adapter import as_the_gpu
from tests.tuning.timers import T4
from tkernels.catalog import OPS
from tkernels.catalog.spec import Goal
from tkernels.launcher import execute
from tkernels.perf import agreement, benchmark, sketch, summary
from tkernels.perf.agreement import disagreement
from tkernels.perf.compare import judge
from tkernels.perf.results import Peaks, Report, Run, Spread


def measured(op, timer=None, shape=(4096,)):
    *_, report = benchmark.run([benchmark.Job(op, op.workloads[0], shape)], timer)
    return report


def statuses(report):
    return {(run.implementation, run.passes): run.status for run in report.results[0].runs}


def test_a_counted_report_holds_counts_and_no_times():
    report = measured(OPS["hinge_loss"])
    (result,) = report.results
    assert (report.title, report.peaks) == ("Counted, not timed", None)
    assert result.min_traffic == {"forward": 8 * 4096, "forward+backward": 12 * 4096, "fused": 12 * 4096}
    assert {run.label: run.counts.bytes // 4096 for run in result.whole_runs if run.label != "torch op"} == {
        "tkernels": 14,
        "tkernels fused": 12,
        "eager": 84,
    }
    assert not any(run.device_us or run.wall_us for run in result.runs)
    assert {verdict.measured for verdict in report.verdicts} == {None}


def test_whatever_stops_an_implementation_is_listed_and_it_gets_no_figures():
    def out_of_memory(input):
        raise torch.OutOfMemoryError

    def without_gradient(**arguments):
        value, grad = tk.fused.mean(**arguments)
        return value, torch.zeros_like(grad)

    baselines = {
        "Liger": lambda: __import__("a_library_that_is_not_installed"),
        "greedy": lambda: out_of_memory,
        "wrong": lambda: lambda input: input.sum(),
        "forward only": lambda: lambda input: input.detach().mean(),
    }
    report = measured(dataclasses.replace(OPS["mean"], baselines=baselines, fused=without_gradient))
    assert (
        statuses(report).items()
        >= {
            ("tkernels", "forward+backward"): "ok",
            ("tkernels", "fused"): "differs",
            ("Liger", "forward"): "absent",
            ("greedy", "forward"): "out of memory",
            ("wrong", "forward"): "differs",
            ("forward only", "forward"): "ok",
            ("forward only", "forward+backward"): "failed",
        }.items()
    )
    assert all((run.cost is None) == (run.status != "ok") for run in report.results[0].runs)
    assert "absent" in summary.for_console(report)
    assert report.results[0].find("Liger", "forward").note.startswith("ModuleNotFoundError: No module named")


def test_a_timed_report_judges_each_target_and_survives_storage(tmp_path):
    """The stand-in's figures: 3 us for any torch code, and 1.1 us more for one launch of ours with 8 warps."""
    goals = [
        Goal("whole", "eager", 0.7, range(8192), "fused"),
        Goal("whole", "torch.compile", 0.7, range(8192)),
        Goal("whole", "copy", 0.9, range(8192), "forward"),
        Goal("whole", "eager", 1.0, range(10**6, 2**63)),
    ]
    report = measured(dataclasses.replace(OPS["mean"], goals=goals), FakeGpuTimer())
    assert set(statuses(report).values()) == {"ok"}
    assert report.peaks.copy_gigabytes_per_second == pytest.approx(2 * 2**22 / 3e-6 / 1e9)
    assert report.peaks.matmul_teraflops == pytest.approx(2 * 256**3 / 3e-6 / 1e12)
    of_copy = (4 * 4096 / 4.1) / (2 * 2**22 / 3)
    assert [verdict.measured for verdict in report.verdicts] == pytest.approx([3 / 4.1, 3 / 5.2, of_copy, None])
    assert [line.split("  ")[-1].strip() for line in summary.for_console(report).splitlines()[-4:]] == [
        "met",
        "MISSED",
        "MISSED",
        "not measured",
    ]
    assert all(run.wall_us.low <= run.wall_us.median <= run.wall_us.high for run in report.results[0].runs)

    report.save(tmp_path / "results.json")
    assert Report.load(tmp_path) == report
    names = [path.stem for path in summary.write_page(report, tmp_path)]
    assert names == ["README", "throughput", "speed-up", "wall-time", "memory", "roofline"]


@pytest.mark.slow
def test_a_compared_head_gets_its_budgets_and_the_errors_of_a_sum_in_16_bits(tmp_path):
    def in_chunks(input, linear_weight, target):
        pairs = zip(input.chunk(32), target.chunk(32), strict=False)
        return sum(op.eager(states, linear_weight, labels, reduction="sum") for states, labels in pairs) / len(input)

    op, shape = OPS["linear_cross_entropy"], (16384, 1024, 8192)
    goal = Goal("GPT-2", "eager", 1.0, range(2**63), budget="1 GiB")
    op = dataclasses.replace(op, baselines={"chunks": lambda: in_chunks}, budgets={"1 GiB": 2**30}, goals=[goal])
    *_, report = benchmark.run([benchmark.Job(op, op.workloads[0]._replace(compared=(shape,)), shape)], None)
    (result,) = report.results
    ours, eager, chunks, roomy = result.runs
    assert (result.error_shape, roomy.implementation, result.matmuls(roomy)) == ((512, 32, 256), "budget 1 GiB", 3)
    assert ours.peak_bytes < roomy.peak_bytes < eager.peak_bytes
    errors = [run.grad_errors["states of mean 0.5"]["linear_weight"] for run in (ours, eager, chunks)]
    assert 1e-3 < errors[0] < 1.5 * errors[1] < errors[2]

    report.save(tmp_path / "results.json")
    assert Report.load(tmp_path) == report
    assert [path.stem for path in summary.write_page(report, tmp_path)][-2:] == ["budgets", "errors"]

    times = {"tkernels": 4.0, "eager": 3.0, "budget 1 GiB": 2.0}
    runs = [Run(name, "forward+backward", device_us=Spread(us, us, us)) for name, us in times.items()]
    timed = dataclasses.replace(
        report, kind="timed", peaks=Peaks(1, 1), results=[dataclasses.replace(result, runs=runs)]
    )
    assert [verdict.measured for verdict in judge([op], timed)] == [1.5]


def test_a_wrong_answer_misses_its_target_however_fast():
    def zeros(input, grad_output=1.0):
        return input.new_zeros(()), torch.zeros_like(input)

    op = dataclasses.replace(OPS["mean"], fused=zeros, goals=[Goal("whole", "eager", 0.1, range(8192), "fused")])
    assert [(verdict.measured, verdict.elements) for verdict in measured(op, FakeGpuTimer()).verdicts] == [(0, [4096])]


@pytest.mark.parametrize("stale", ["arguments", "results"])
def test_a_call_that_is_only_right_until_it_is_repeated_is_not_timed(stale):
    watched = []

    def fused(input, grad_output=1.0):
        """After the check against the reference and two more calls, it goes by the last of those."""
        if input.is_meta:
            return tk.fused.mean(input)
        if len(watched) < 3:
            watched.append((input, tk.fused.mean(input)))
        kept_input, kept_results = watched[-1]
        return tk.fused.mean(kept_input) if stale == "arguments" else kept_results

    op = dataclasses.replace(OPS["mean"], fused=fused)
    *_, report = benchmark.run([benchmark.Job(op, op.workloads[0], (64,), passes=("fused",))], FakeGpuTimer())
    (run,) = report.results[0].runs
    assert (run.status, run.cost, "third call differs" in run.note) == ("differs", None, True)


@pytest.mark.compiled
@pytest.mark.versions
def test_the_third_call_is_a_replay(monkeypatch):
    op, planned = OPS["hinge_loss"], []
    monkeypatch.setattr(execute, "execute", lambda launch, run=execute.execute: (planned.append(launch), run(launch)))
    job = benchmark.Job(op, op.workloads[0], (64,))
    with as_the_gpu():
        calls = agreement.first_and_third(
            lambda given: lambda: [op.function(**given)], lambda seed: job.arguments("cpu", seed), FakeGpuTimer()
        )
    assert (len(planned), agreement.difference(*calls)) == (2, "")


def test_below_sm_80_the_workloads_and_the_ceiling_are_float16_and_bfloat16_is_not_called_compiled():
    assert {job.workload.dtype for job in benchmark.plan_jobs([OPS["token_stats"]], T4(), True)} == {torch.float16}
    op = OPS["mean"]
    job = benchmark.Job(op, op.workloads[0]._replace(dtype=torch.bfloat16), (64,), passes=("forward",))
    *_, report = benchmark.run([job], T4())
    assert list(statuses(report).values()) == ["ok", "ok", "unsupported"]
    assert "a float16 matmul" in " ".join(summary.for_console(report).split())


@pytest.mark.parametrize(
    ("name", "shape", "small"),
    [
        ("cross_entropy", (2, 21, 256, 256), (2, 21, 64, 128)),
        ("cross_entropy", (8, 2**22), (2, 2**18)),
        ("target_assign", (8, 2**20, 4), (2, 2**16, 4)),
        ("linear_cross_entropy", (8192, 1152, 262144), (2, 4, 262144)),
    ],
)
def test_any_shape_is_cut_down_to_one_that_can_be_interpreted(name, shape, small):
    assert sketch.small_shape(OPS[name], shape) == small


def test_slow_kernels_are_counted_once_at_their_cap_and_a_missing_gradient_is_no_failure():
    (job,) = benchmark.plan_jobs([OPS["gammainc"]], None, quick=False)
    *_, report = benchmark.run([job], None)
    assert job.shape == (1024,)
    assert list(statuses(report).values()) == ["ok", "ok", "unsupported", "ok"]
    (result,) = report.results
    assert result.min_traffic == {"forward": 12 * 1024, "forward+backward": 24 * 1024, "fused": 20 * 1024}
    assert result.speedup(result.runs[0]) == 12 / 40


def test_a_size_that_cannot_fit_is_listed_before_anything_is_allocated():
    op = OPS["mean"]
    jobs = [benchmark.Job(op, op.workloads[0], (size,), passes=("fused",)) for size in (2**40, 64)]
    *_, report = benchmark.run(jobs, FakeGpuTimer())
    assert (statuses(report), report.faults) == ({("tkernels", "forward"): "out of memory"}, [])
    assert re.search(rf" 64 +tkernels .*\n.* {2**40} .* out of memory", summary.for_console(report))


def test_a_reference_that_outgrows_its_estimate_does_not_end_the_benchmark(monkeypatch):
    monkeypatch.setattr("tkernels.ops.mean.api._unrounded_mean", Mock(side_effect=torch.OutOfMemoryError))
    assert statuses(measured(OPS["mean"], FakeGpuTimer())) == {("tkernels", "forward"): "out of memory"}


def test_a_step_that_waits_for_the_host_is_told_from_one_that_fails():
    def raising(message):
        raise RuntimeError(message)

    assert FakeGpuTimer().syncs(lambda: raising("called a synchronizing CUDA operation"))
    with pytest.raises(RuntimeError, match="other"):
        FakeGpuTimer().syncs(lambda: raising("other"))


def test_device_times_are_in_microseconds():
    assert dataclasses.astuple(FakeGpuTimer().device_us(lambda: None)) == pytest.approx(
        dataclasses.astuple(Spread(3, 2.982, 3.018))
    )


@pytest.mark.parametrize("spoiled", [0.0, float("nan"), float("inf")])
def test_one_bad_element_among_many_tiny_ones_is_a_disagreement(spoiled):
    expected = torch.full((10**6,), 1e-9, dtype=torch.bfloat16)
    expected[0] = float("nan")
    actual = expected.clone()
    assert disagreement([actual], [expected]) == ""
    actual[-1] = spoiled
    assert "result 0 is off" in disagreement([actual], [expected])


def test_a_subnormal_number_may_be_one_step_off_but_not_two():
    steps = torch.tensor([[3.0], [4.0], [5.0]]).mul(2**-24).half()
    assert [bool(disagreement([actual], [steps[0]])) for actual in steps] == [False, False, True]
