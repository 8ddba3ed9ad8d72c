"""The lines that only a GPU reaches, run against a stub driver behind Triton's real launch path."""

import operator
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch
from triton.compiler import make_backend
from triton.runtime.jit import native_specialize_impl

from scripts.gpu_visit.stub_driver import StubDriver
from tests.support import each_op, is_sample, plainest
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import run_on_device
from tkernels.launcher.gpu import _integer_traits
from tkernels.launcher.kernel import Launch, specialised
from tkernels.launcher.plan import Gpu, gpu_for
from tkernels.offline.compiler import TARGETS, active_driver, compile_launch
from tkernels.perf.steps import launches_of


@pytest.fixture(autouse=True)
def remembering(monkeypatch):
    """These tests are what lets a new release of Triton into `gpu.TESTED_RELEASES`."""
    monkeypatch.setattr("tkernels.launcher.gpu.REMEMBERS", True)


def fresh(kernel):
    """With no binary yet. It keeps its name, which Triton's disk cache leaves out of its key."""
    return specialised(kernel.function, kernel.tiling, kernel.name, kernel.loss_fn)


@each_op(quick=is_sample)
def test_launches_reach_the_driver_on_their_own_device_and_its_stream(op, monkeypatch):
    driver = StubDriver()
    monkeypatch.setattr(torch.cuda, "device", driver.switch_to)
    monkeypatch.setattr(torch.cuda, "current_device", driver.get_current_device)
    for _, launch in launches_of(op, plainest(op).make(Sampler(torch.float32, "cpu"), plainest(op).shape)):
        # A copy, so that the real kernel's cache never holds a stub.
        kernel = fresh(launch.kernel)
        with active_driver(driver):
            for _ in ("through Triton", "remembered"):
                run_on_device(launch._replace(kernel=kernel, device=torch.device("cuda", 3)))
        found, remembered = driver.launched[-2:]
        grid = (*launch.plan.grid, 1, 1)[:3]
        assert found[1:] == remembered[1:] == (grid, "stream of 3", launch.plan.config.num_warps, ANY)
        assert found[0] == remembered[0]
        assert all(map(operator.is_, found[-1], remembered[-1]))
        assert (len(found[-1]), driver.device) == (len(remembered[-1]), 0)


def test_a_remembered_binary_is_the_one_that_triton_would_choose(monkeypatch):
    driver, memory = StubDriver(), torch.empty(4 * 4096)
    monkeypatch.setattr(torch.cuda, "current_device", driver.get_current_device)
    # One plan, for which alignment, a stride and the labels' type each need a binary of their own.
    aligned, labels = memory[:4096], torch.empty(4096)
    calls = [(aligned, labels), (memory[1:4097], labels), (memory[::4], labels), (aligned, labels.bool())]
    launches = [launches_of(OPS["hinge_loss"], {"input": input, "target": target})[0][1] for input, target in calls]
    kernel = fresh(launches[0].kernel)
    with active_driver(driver):
        for margin, launch in enumerate(2 * launches):
            arguments = {
                **launch.arguments,
                "scalar0": float(margin),
                "iteration_space": (4096 - 16 * margin, *launch.arguments["iteration_space"][1:]),
            }
            run_on_device(Launch(kernel, launches[0].plan, torch.device("cuda", 0), arguments))
    binaries = [binary for binary, *_ in driver.launched]
    assert binaries[4:] == binaries[:4]
    assert len(set(binaries)) == sum(key[0] is kernel for key in launches[0].plan.binaries) == 4


@pytest.mark.parametrize(
    "value", [0, 1, 2, 16, -1, -16, -100, 2**31 - 16, 2**31 - 1, 2**31, -(2**31), -(2**31) - 16, 2**63]
)
def test_integers_that_are_remembered_as_one_are_one_to_triton(value):
    def compiled_for(number):
        return native_specialize_impl(make_backend(TARGETS["sm_90"].gpu), number, False, True, True)

    others = [
        sign * (base + step) for sign in (1, -1) for base in (0, 8, 2**30, 2**31, 2**40) for step in range(-2, 18)
    ]
    alike = [other for other in [value, *others] if _integer_traits(other) == _integer_traits(value)]
    assert {compiled_for(other) for other in alike} == {compiled_for(value)}


def test_screening_a_launch_on_a_gpu_leaves_the_driver_in_place():
    (_, launch), *_ = launches_of(OPS["mean"], {"input": torch.empty(4096)})
    kernel, driver = fresh(launch.kernel), StubDriver()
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
