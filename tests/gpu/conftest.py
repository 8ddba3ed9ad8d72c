import os

import pytest
import torch

import tkernels as tk
from scripts.gpu_visit.fake_timer import FakeGpuTimer
from scripts.gpu_visit.testing import REHEARSAL
from tkernels.perf.timer import local_timer


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except torch.OutOfMemoryError:
        if item.get_closest_marker("huge"):
            pytest.skip("too large for this GPU")
        raise


@pytest.fixture
def timer():
    """The stand-in cannot see a sync, so outside a rehearsal its passes would only mislead."""
    chosen = FakeGpuTimer() if os.environ.get(REHEARSAL) else local_timer()
    if chosen is None:
        pytest.skip("needs a GPU")
    with chosen.session(), tk.configure(backend="triton", check=False):
        yield chosen
