"""A kernel's assertion is in its binary, and in each process that it stops on a GPU."""

import subprocess
import sys

import pytest
import torch

from tests.contract.test_bad_input import spoil
from tests.emulator import AssertionFailed
from tests.emulator.adapter import emulating
from tests.support import ROOT, each_op, leads_family, plainest
from tkernels.catalog.spec import Sampler

# Valid calls come first, so that the bad one is a replay, or a replay of a CUDA graph.
ON_A_GPU = """
import sys, torch
from tests.contract.test_bad_input import spoil
from tests.support import OPS, Sampler, plainest

op, way = OPS[sys.argv[1]], sys.argv[2]
clean = plainest(op).make(Sampler(torch.float32, "cuda"), plainest(op).shape)
name, bad = next((name, bad) for name, bad in op.labels if name in clean)
clean[name] = clean[name].long()
call = lambda: op.function(**clean)
if way == "compiled":
    call = torch.compile(call, fullgraph=True)
for _ in range(3):
    call()
if way == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    call = graph.replay
clean[name].copy_(spoil(clean, name, bad)[0][name])
torch.cuda.synchronize()
print("valid calls ran", flush=True)
call()
torch.cuda.synchronize()
"""


def has_labels(op):
    arguments = plainest(op).make(Sampler(torch.float32, "meta"), plainest(op).shape)
    return leads_family(op) and any(name in arguments for name, _ in op.labels)


@pytest.mark.compiled
@each_op(has_labels, versions=lambda op: op.name == "cross_entropy")
def test_compiled_code_stops_on_a_bad_label(op):
    clean = plainest(op).make(Sampler(torch.float32, "cpu"), plainest(op).shape)
    name, bad = next((name, bad) for name, bad in op.labels if name in clean)
    with emulating(), pytest.raises(AssertionFailed, match=r"^tkernels: "):
        op.function(**spoil(clean, name, bad)[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("way", ["replayed", "graph", "compiled"])
@each_op(has_labels)
def test_a_gpu_stops_on_a_bad_label(op, way):
    ended = subprocess.run([sys.executable, "-c", ON_A_GPU, op.name, way], cwd=ROOT, capture_output=True, text=True)
    assert "valid calls ran" in ended.stdout, ended.stderr
    assert ended.returncode != 0
    assert "tkernels: " in ended.stdout + ended.stderr
