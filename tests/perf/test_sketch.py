import pytest
import torch

from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.offline.meter import adopting_kernels
from tkernels.perf import sketch


def test_liger_is_counted_on_its_path_for_cuda():
    """There it adds each chunk's product straight into the head's gradient. Elsewhere it holds two copies more."""
    pytest.importorskip("liger_kernel")
    op = OPS["linear_cross_entropy"]
    arguments = op.make("mean", Sampler(torch.bfloat16, "meta"), (512, 4096, 32000))
    liger, grad_output = op.baselines["Liger"](), torch.ones((), device="meta")
    with adopting_kernels():
        meter = sketch.meter_whole(lambda: lambda: op.step(liger, arguments, grad_output)).meter
    assert 1 < meter.peak_bytes / arguments["linear_weight"].nbytes < 1.1
    assert arguments["input"].device == torch.device("meta")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear_token_stats", "linear_distill_loss"])
def test_trl_is_counted_with_its_kernels(name):
    pytest.importorskip("trl")
    op = OPS[name]
    workload = op.workloads[0]
    arguments = op.make(workload.case, Sampler(torch.bfloat16, "meta"), (512, 1024, 32000))
    trl = op.baselines["TRL"]()
    grad_output = torch.ones(512 if name == "linear_token_stats" else (), device="meta")
    with adopting_kernels():
        meter = sketch.meter_whole(lambda: lambda: op.step(trl, arguments, grad_output)).meter
    assert any(event.is_kernel for event in meter.events)
