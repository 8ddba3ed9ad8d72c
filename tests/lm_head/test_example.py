import re

import numpy as np
import pytest

from tests.test_package import python


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_the_example_starts_with_torchrun_and_follows_the_unsharded_loss(tp_size):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = ["--nproc-per-node", str(2 * tp_size), "examples/train_fsdp2.py", "--tensor-parallel", str(tp_size)]
    output = python(*torchrun, *example, GLOO_SOCKET_IFNAME="lo")
    sharded, unsharded = np.array(re.findall(r" sharded ([\d.]+) +unsharded ([\d.]+)", output), float).T
    assert unsharded[-1] < unsharded[0] - 1
    np.testing.assert_allclose(sharded, unsharded, rtol=1e-5)
