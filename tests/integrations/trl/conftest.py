import pytest

from tkernels.integrations.trl import unpatch


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    # With this set, a trainer does not report its use to the Hub.
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    unpatch()
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)
