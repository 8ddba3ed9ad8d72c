import contextlib
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

# Read when Triton is imported, and the compile tests cannot run with it. One test sets it for a subprocess.
os.environ.pop("TRITON_INTERPRET", None)

import tkernels as tk
from tests.emulator import adapter
from tests.support import BACKENDS, EMULATED, Backend

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_cuda = hasattr(item, "callspec") and "cuda" in [
            item.callspec.params.get(name) for name in ("backend", "kernels")
        ]
        if on_cuda:
            item.add_marker(pytest.mark.gpu)
        elif item.get_closest_marker("slow_to_interpret"):
            item.add_marker(pytest.mark.slow)
        # These lean on Triton's private names.
        if item.path.parent.name in ("launcher", "offline"):
            item.add_marker(pytest.mark.versions)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    for name in ("TKERNELS_BACKEND", "TKERNELS_CHECK", "TKERNELS_AUTOTUNE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "empty-cache"))


@contextlib.contextmanager
def _running(name):
    """The emulator brings its own poison for unwritten memory."""
    if name == "interpreted" and EMULATED:
        with mock.patch("tkernels.offline.meter.PoisonedMemory", adapter.Poisoning), adapter.executing(EMULATED):
            yield
    else:
        yield


def _use(name):
    with tk.configure(backend="reference" if name == "reference" else "triton", check=False), _running(name):
        yield Backend(name)


@pytest.fixture(params=[*BACKENDS, "reference"])
def backend(request):
    """Each way that an op can run, with checks off."""
    yield from _use(request.param)


@pytest.fixture(params=BACKENDS)
def kernels(request):
    """Each way that the kernels can run, with checks off."""
    yield from _use(request.param)


@pytest.fixture
def interpreted():
    """The interpreter itself, whose accesses the meter can count."""
    with tk.configure(backend="triton", check=False):
        yield Backend("interpreted")
