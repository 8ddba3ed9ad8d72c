"""The samples with which torch tests its own ops."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tkernels as tk
from tests.support import map_tensors

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("op_info")]

# Importing torch's test library freezes its global flags, so another process does that.
SAVE_SAMPLES = """
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db
torch.manual_seed(0)
names = ("nn.functional.binary_cross_entropy_with_logits", "nn.functional.multi_margin_loss")
found = {x.name: x.reference_inputs("cpu", torch.float64) for x in op_db if x.name in names}
calls = {name: [{"input": x.input, "target": x.args[0], **x.kwargs} for x in found[name]] for name in names}
torch.save(calls, sys.argv[1])
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    pytest.importorskip("expecttest")
    path = tmp_path_factory.mktemp("op_info") / "samples.pt"
    subprocess.run([sys.executable, "-c", SAVE_SAMPLES, path], check=True)
    return torch.load(path)


def torchs_step(function, input, **arguments):
    leaf = input.clone().requires_grad_()
    value = function(leaf, **arguments)
    return value, *torch.autograd.grad(value.sum(), leaf)


def test_binary_cross_entropy(backend, samples):
    found = samples["nn.functional.binary_cross_entropy_with_logits"]
    assert len(found) >= 20
    for sample in found:
        arguments = map_tensors(lambda x: x.to(backend.device), sample)
        if not ((sample["target"] >= 0) & (sample["target"] <= 1)).all():
            with tk.configure(check=True), pytest.raises(ValueError, match="it must be from 0 to 1"):
                tk.binary_cross_entropy_with_logits(**arguments)
            arguments["target"] = arguments["target"].sigmoid()
        actual = backend.value_and_grad(tk.binary_cross_entropy_with_logits, **arguments)
        expected = torchs_step(F.binary_cross_entropy_with_logits, **arguments)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_multi_margin_loss(backend, samples):
    found = samples["nn.functional.multi_margin_loss"]
    assert len(found) >= 50
    for sample in found:
        arguments = map_tensors(lambda x: x.to(backend.device), sample)
        expected = torchs_step(F.multi_margin_loss, **arguments)
        # torch also takes one row with a label of shape [1], and a 0-d row.
        rows = torch.atleast_1d(arguments.pop("input"))
        arguments |= {"target": arguments["target"].view(rows.shape[:-1]), "squared": arguments.pop("p", 1) == 2}
        actual = backend.value_and_grad(tk.multi_margin_loss, rows, **arguments)
        for got, wanted in zip(actual, expected, strict=True):
            torch.testing.assert_close(got.view_as(wanted), wanted, rtol=1e-13, atol=0)
