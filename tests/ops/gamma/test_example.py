import re
import runpy

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_survival_example_reaches_scipys_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["fit_survival.py", str(tmp_path / "fit.png")])
    runpy.run_path(str(ROOT / "examples" / "fit_survival.py"), run_name="__main__")
    ours, theirs = (tuple(map(float, fit)) for fit in re.findall(r"shape (\S+) +scale (\S+)", capsys.readouterr().out))
    assert theirs == pytest.approx((0.469451, 1665.158), rel=1e-5)
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
