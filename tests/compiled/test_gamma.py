"""The limits for each point that docs/gamma.md gives, with each approximate instruction at its worst."""

import pytest

from tests.compiled.test_ops import WORST_CASES
from tests.emulator.adapter import emulating
from tests.gamma_oracle import FUNCTIONS
from tests.ops.gamma import scoring
from tests.support import Backend

pytestmark = pytest.mark.compiled


@pytest.mark.parametrize("mode", WORST_CASES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_golden_table_is_within_the_limits(name, mode):
    a, x, _, truth = scoring.golden_table()
    with emulating(mode) as reports:
        scoring.assert_within_limits(Backend("emulated"), name, a.float(), x.float(), truth)
    assert reports
