import dataclasses
import functools
import json

import pytest
import torch
import triton.testing

import tkernels as tk
from tkernels.ops.catalog import OPS
from tkernels.perf import benchmark, summary, timing

CPU = torch.device("cpu")


def test_counted_report_holds_counts_and_no_times():
    report = benchmark.run([OPS["hinge_loss"]], "counted", CPU, [4096])
    result = report.results[0]
    assert (report.title, report.copy_gigabytes_per_second, result.timed) == ("Counted, not timed", None, {})
    assert result.floor_bytes == 12 * 4096
    assert {name: counts.bytes // 4096 for name, counts in result.counted.items()} == {
        "tkernels": 14,
        "tkernels.fused": 12,
        "eager": 84,
    }


def test_a_wrong_gradient_stops_the_benchmark():
    def no_gradient(**arguments):
        value, grad = tk.fused.mean(**arguments)
        return value, torch.zeros_like(grad)

    with pytest.raises(benchmark.WrongResultError, match=r"tkernels.fused mean: whole, float32 \[4096\] differs"):
        benchmark.run([dataclasses.replace(OPS["mean"], fused=no_gradient)], "counted", CPU, [4096])


def test_timed_report_with_a_stand_in_for_the_gpu(monkeypatch, tmp_path):
    """Every line of the timed path runs. The figures are the stand-in's, and go nowhere but this folder."""

    def do_bench(step, quantiles):
        step()
        return [0.004 * quantile for quantile in quantiles]

    monkeypatch.setattr(triton.testing, "do_bench", do_bench)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(timing, "WALL_REPEATS", 1)
    monkeypatch.setattr(timing, "COPY_BYTES", 2**16)
    report = benchmark.run(list(OPS.values()), "timed", CPU, [4096])

    result = report.results[0]
    assert (list(result.timed), result.counted) == (
        ["tkernels", "tkernels.fused", "eager", "torch.compile"],
        {},
    )
    assert dataclasses.astuple(result.timed["eager"])[:3] == pytest.approx((2, 0.8, 3.2))
    assert report.copy_gigabytes_per_second == pytest.approx(2 * 2**16 / 2e-6 / 1e9)
    written = summary.write(report, tmp_path)
    assert [path.name for path in written] == ["results.json", "README.md", "throughput.png", "wall-time.png"]
    assert json.loads(written[0].read_text())["kind"] == "timed"
    assert "38% |" in written[1].read_text(encoding="utf-8")
