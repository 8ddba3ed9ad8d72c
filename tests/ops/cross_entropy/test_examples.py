import re

import numpy as np
import pytest

from tests.test_package import python


@pytest.mark.slow
def test_the_digits_example_follows_torchs_loss_curve():
    _, *steps, accuracies = python("examples/train_digits.py").splitlines()
    torchs, *ours = np.loadtxt(steps)[:, 1:].T
    assert torchs[-1] < torchs[0] / 4
    np.testing.assert_allclose(ours, [torchs] * 2, rtol=1e-5)
    assert min(map(float, re.findall(r"([\d.]+)%", accuracies))) > 85


@pytest.mark.slow
def test_the_sharded_example_starts_with_torchrun_and_follows_the_unsplit_loss():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    output = python(*torchrun, "examples/train_sharded_head.py", GLOO_SOCKET_IFNAME="lo")
    sharded, unsplit = np.array(re.findall(r"over 2 ranks ([\d.]+) +unsplit ([\d.]+)", output), float).T
    assert unsplit[-1] < unsplit[0] - 0.1
    np.testing.assert_allclose(sharded, unsplit, rtol=1e-5)
