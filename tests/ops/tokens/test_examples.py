import re

import numpy as np
import pytest

from tests.support import require_model
from tests.test_package import python

pytestmark = pytest.mark.slow


def test_dpo_kto_and_grpo_equal_their_unfused_forms():
    _, *lines = python("examples/preference_losses.py").splitlines()
    assert [line.split()[0] for line in lines] == ["dpo", "kto", "grpo"]
    fused, unfused, difference = np.loadtxt(lines, usecols=(1, 2, 3)).T
    np.testing.assert_allclose(fused, unfused, atol=3e-6)
    assert difference.max() < 1e-5


@pytest.mark.exhaustive
def test_distilling_gpt2_lowers_the_divergence():
    require_model("distilbert/distilgpt2")
    require_model("openai-community/gpt2")
    output = python("examples/distill_gpt2.py", "--steps", "3", "--length", "48")
    first, last = map(float, re.findall(r"held-out KL ([\d.]+)", output))
    assert 0 < last < first
