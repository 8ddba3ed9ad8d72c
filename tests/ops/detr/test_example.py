import re

import pytest

from examples import train_detr


@pytest.mark.slow
def test_the_patched_detr_learns_in_step_with_the_stock_one(capsys):
    train_detr.main()
    steps = re.findall(r"patched (\S+) +stock (\S+)", capsys.readouterr().out)
    ours, theirs = (list(map(float, column)) for column in zip(*steps, strict=True))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < 0.75 * ours[0]
