import os

import pytest

import tkernels as tk
from gpu_visit.stand_in import StandIn
from gpu_visit.testing import REHEARSAL
from tkernels.perf.rig import local_rig


@pytest.fixture
def rig():
    """The stand-in cannot see a sync, so outside a rehearsal its passes would only mislead."""
    chosen = StandIn() if os.environ.get(REHEARSAL) else local_rig()
    if chosen is None:
        pytest.skip("needs a GPU")
    with chosen.session(), tk.configure(backend="triton", check=False):
        yield chosen
