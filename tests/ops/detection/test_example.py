import re
import runpy

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_patched_detector_learns_in_step_with_the_stock_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train_detector.py", str(tmp_path / "anchors.png")])
    runpy.run_path(str(ROOT / "examples" / "train_detector.py"), run_name="__main__")
    steps = re.findall(r"patched (\S+) +stock (\S+)", capsys.readouterr().out)
    ours, theirs = (list(map(float, column)) for column in zip(*steps, strict=True))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert ours[-1] < ours[0] / 2
    assert (tmp_path / "anchors.png").read_bytes().startswith(b"\x89PNG")
