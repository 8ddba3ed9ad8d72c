"""Triton's own C launcher, linked to a stub of libcuda, must hand each kernel the bytes that its PTX declares."""

import ctypes
import multiprocessing
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver, include_dirs

from tests.support import plainest
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import run_on_device
from tkernels.offline.compiler import compile_launch
from tkernels.perf.steps import launches_of

STREAM = 0x5EED
PTX_TYPES = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}
OnLaunch = ctypes.CFUNCTYPE(None, *4 * [ctypes.c_uint], ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def scalars(value):
    """What is left of an argument once None, the integer 1 and device functions are compiled in."""
    if isinstance(value, tuple):
        return [scalar for item in value for scalar in scalars(item)]
    if value is None or isinstance(value, triton.JITFunction) or (type(value) is int and value == 1):
        return []
    return [value.data_ptr() if torch.is_tensor(value) else value]


def expected_call(launch):
    parameters = []
    for parameter in launch.kernel.function.params:
        if not parameter.is_constexpr:
            value = launch.arguments[parameter.name]
            parameters += [value] if parameter.do_not_specialize and type(value) is int else scalars(value)
    # Triton adds two pointers to scratch memory, which no kernel here needs.
    return (*launch.plan.grid, 1, 1)[:3], 32 * launch.plan.config.num_warps, STREAM, [*parameters, 0, 0]


def received_calls(libcuda, launch):
    """Through Triton's search for the binary, and then from the plan's memory of it."""
    entry = re.search(r"\.entry \w+\((.*?)\)", compile_launch(launch, "sm_90").text("ptx"), re.DOTALL)[1]
    kinds, calls = [PTX_TYPES[name] for name in re.findall(r"\.param \.(\w+)", entry)], []

    @OnLaunch
    def receive(x, y, z, threads, stream, parameters):
        values = [kind.from_address(parameters[index]).value for index, kind in enumerate(kinds)]
        calls.append(((x, y, z), threads, stream, values))

    ctypes.c_void_p.in_dll(libcuda, "on_launch").value = ctypes.cast(receive, ctypes.c_void_p).value
    run_on_device(launch)
    run_on_device(launch)
    return calls


def launch_every_kernel(library):
    libcuda, driver = ctypes.CDLL(library, ctypes.RTLD_GLOBAL), CudaDriver()
    torch.cuda.current_device = driver.get_current_device = lambda: 0
    driver.get_current_stream, driver.get_device_capability = lambda device: STREAM, lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    launches = {
        launch.kernel: launch._replace(device=torch.device("cuda", 0))
        for op in OPS.values()
        for _, launch in launches_of(op, plainest(op).make(Sampler(torch.float32, "cpu"), plainest(op).shape))
    }
    return [(x.kernel.name, received_calls(libcuda, x), expected_call(x)) for x in launches.values()]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real libcuda is loaded")
def test_each_kernel_receives_its_grid_stream_and_parameters(tmp_path, monkeypatch):
    library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("libcuda_stub.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    # A library cannot be unloaded, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outcomes = process.submit(launch_every_kernel, str(library)).result()
    assert len(outcomes) > len(OPS)
    for name, received, expected in outcomes:
        assert received == [expected, expected], name
