import gc
import sys

import pytest

from tkernels.integrations.trl import unpatch


@pytest.fixture
def own_trainer_state(monkeypatch):
    # With this set, a trainer does not report its use to the Hub.
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    # Trainers collect garbage as they start, which takes far longer than their tiny steps.
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    yield
    unpatch()
    if "accelerate" in sys.modules:
        sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)
