import pytest


@pytest.fixture(autouse=True)
def _every_test_has(own_trainer_state):
    pass
