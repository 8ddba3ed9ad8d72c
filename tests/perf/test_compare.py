import dataclasses

import pytest

from tkernels.perf.compare import regressions
from tkernels.perf.results import Peaks, Report, Result, Run, Spread


def report(gpu="H100", implementation="tkernels", shape=(8,), **figures):
    run = Run(implementation, "forward", **{"device_us": Spread(100, 99, 101), "peak_bytes": 1000} | figures)
    result = Result("mean", "whole", "float32", shape, {"forward": 32}, 8, [], [run])
    return Report("timed", gpu, {}, None, Peaks(1, 1), [], 1, [result])


@pytest.mark.parametrize(
    ("figures", "changes"),
    [
        ({"device_us": Spread(110, 109, 111)}, ["device time rose from 100.0 to 110.0 us"]),
        ({"device_us": Spread(110, 100, 120)}, []),
        ({"device_us": Spread(104, 104, 104)}, []),
        ({"device_us": Spread(50, 50, 50)}, []),
        ({"peak_bytes": 2000}, ["peak bytes rose from 1,000 to 2,000"]),
        ({"status": "differs", "device_us": None}, ["now differs"]),
    ],
    ids=str,
)
def test_a_regression_is_beyond_both_the_threshold_and_the_spread(figures, changes):
    assert regressions(report(), report(**figures)) == (1, [f"mean: whole, float32, 8, forward: {c}" for c in changes])


def test_peers_and_other_sizes_are_not_compared():
    slow = Spread(900, 900, 900)
    assert regressions(report(implementation="eager"), report(implementation="eager", device_us=slow)) == (0, [])
    assert regressions(report(), report(shape=(9,), device_us=slow)) == (0, [])


@pytest.mark.parametrize("change", [{"gpu": "H200"}, {"kind": "counted", "peaks": None, "results": []}], ids=str)
def test_reports_of_other_kinds_or_gpus_are_refused(change):
    with pytest.raises(ValueError, match="the old report was timed for H100, and this run is"):
        regressions(report(), dataclasses.replace(report(), **change))
