"""The lines that only a GPU reaches, run against a stub driver behind Triton's real launch path."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.support import each_op, plainest
from tkernels.launcher.execute import run_on_device
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.plan import Gpu, gpu_for
from tkernels.offline.compiler import TARGETS, active_driver, compile_launch
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Sampler
from tkernels.perf.launches import launches_of


class StubDriver:
    def __init__(self):
        self.device, self.launched = 0, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda name, *rest: (None, name, 32, 0, 1024),
        )

    @contextmanager
    def switch_to(self, device):
        previous, self.device = self.device, device
        yield
        self.device = previous

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return f"stream of {device}"

    def get_current_target(self):
        return TARGETS["sm_90"].gpu

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, name, *rest: self.launched.append((name, (x, y, z), stream, metadata.num_warps))


@each_op()
def test_launches_reach_the_driver_on_their_own_device_and_its_stream(op, monkeypatch):
    driver = StubDriver()
    monkeypatch.setattr(torch.cuda, "device", driver.switch_to)
    for _, launch in launches_of(op, plainest(op).make(Sampler(torch.float32, "cpu"), plainest(op).shape)):
        # A copy, so that the real kernel's cache never holds a stub.
        kernel = Kernel(triton.jit(launch.kernel.function.fn), launch.kernel.schedule)
        with active_driver(driver):
            run_on_device(launch._replace(kernel=kernel, device=torch.device("cuda", 3)))
        grid = (*launch.plan.grid, 1, 1)[:3]
        assert driver.launched.pop() == (kernel.name, grid, "stream of 3", launch.plan.config.num_warps)
        assert (driver.device, driver.launched) == (0, [])


def test_screening_a_launch_on_a_gpu_leaves_the_driver_in_place():
    (_, launch), *_ = launches_of(OPS["mean"], {"input": torch.empty(4096)})
    kernel, driver = Kernel(triton.jit(launch.kernel.function.fn), launch.kernel.schedule), StubDriver()
    with active_driver(driver):
        compile_launch(launch._replace(kernel=kernel, device=torch.device("cuda", 0)), "sm_90")
    assert (list(kernel.function.device_caches), driver.launched) == ([0], [])


def test_a_gpu_is_planned_for_by_its_own_properties(monkeypatch):
    properties = {33: SimpleNamespace(name="NVIDIA L4", multi_processor_count=58)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.get)
    assert gpu_for(torch.device("cuda", 33)) == Gpu("NVIDIA L4", 58)


@each_op()
def test_other_devices_are_refused(op):
    (_, launch), *_ = launches_of(op, plainest(op).make(Sampler(torch.float32, "meta"), plainest(op).shape))
    with pytest.raises(ValueError, match="takes GPU or CPU tensors; got a tensor on mps"):
        run_on_device(launch._replace(device=torch.device("mps")))
