"""The manual's products and peaks, counted on meta tensors."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch

from tests.support import ROOT
from tkernels.integrations.trl import patch
from tkernels.offline.meter import Meter

pytestmark = pytest.mark.slow

CLASSES, HIDDEN = 151936, 4096
MANUAL = (ROOT / "docs/trl.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| ([\w, -]+) \| (frozen|trained), (\w+) \| (\d+) \| (.+) \| (.+) \|$", MANUAL, re.MULTILINE)
BETAS = {"Distillation, KL": 0.0, "Distillation, JSD": 0.5}


@pytest.fixture
def trl_as_on_a_gpu(monkeypatch):
    """There its kernels and its products work in place. Elsewhere they make float32 temporaries."""
    if not pytest.importorskip("trl").__version__.startswith("1.21."):
        pytest.skip("the manual counts TRL 1.21")

    def project(tile, hidden, weight, bias, start, end, dtype):
        torch.mm(hidden, weight[start:end].to(dtype).T, out=tile.view(dtype)[:, : end - start])

    log_probs, divergence = (
        importlib.import_module(f"trl.kernels.chunked_{name}") for name in ("logprob", "divergence")
    )
    for module, kernels in ((log_probs, ["forward"]), (divergence, ["stats", "ratio", "jsd"])):
        for kernel in (*kernels, "backward"):
            monkeypatch.setattr(module, f"_{kernel}_tile", lambda *args, **kwargs: None)
        monkeypatch.setattr(module, "_addmm_fp32", torch.Tensor.addmm_)
    monkeypatch.setattr(divergence, "_project", project)


def cost(monkeypatch, work, head, dtype, tokens, patched):
    # The meta device has no autocast. TRL casts each part of the head without it.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: patched)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda *_: torch.bfloat16)
    utils, trainer = (importlib.import_module(f"trl.trainer.{name}") for name in ("utils", "distillation_trainer"))
    hidden = torch.empty(int(tokens), HIDDEN, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight = torch.empty(CLASSES, HIDDEN, dtype=getattr(torch, dtype), device="meta", requires_grad=head == "trained")
    teacher, labels = weight.detach().bfloat16(), hidden.new_empty(len(hidden), dtype=torch.long)

    def loss(weight):
        if work in BETAS:
            states = hidden[None], hidden.detach()[None]
            return trainer._chunked_divergence_loss(*states, weight, teacher, labels[None], BETAS[work])[0]
        chunk = utils._CHUNKED_LOGPROB_CHUNK_SIZE
        log_probs, entropy, *_ = utils._ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, chunk)
        return (log_probs + entropy if "entropy" in work else log_probs).sum()

    if patched:
        utils._ChunkedLogProbFunction.begin(SimpleNamespace(entropy_coef=0.01 * ("entropy" in work)))
    with Meter() as meter:
        loss(weight).backward()
    return f"{meter.matmul_flops / (2 * hidden.numel() * CLASSES):.2g}, {meter.peak_bytes / 1e9:.2f} GB"


def test_every_row_of_the_table_is_counted():
    assert len(ROWS) == MANUAL.count(" GB |\n") > 0


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row[:4]))
def test_trls_cost(row, trl_as_on_a_gpu, monkeypatch):
    assert cost(monkeypatch, *row[:4], patched=False) == row[4]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row[:4]))
def test_the_patched_cost(row, interpreted, monkeypatch):
    pytest.importorskip("trl")
    patch()
    assert cost(monkeypatch, *row[:4], patched=True) == row[5]
    theirs, ours = (float(cell.split()[1]) for cell in row[4:])
    assert ours < theirs
