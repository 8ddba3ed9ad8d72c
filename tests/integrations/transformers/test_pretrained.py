import copy
import re

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.transformers.support import step, transformers, with_patched_copy
from tests.support import require_model
from tests.test_package import python

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def downloaded():
    require_model(MODEL)


def test_distilgpt2_has_the_stock_loss_and_gradients(downloaded):
    text = "A kernel that never builds the logits leaves room for a longer batch."
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    stock, patched = with_patched_copy(stock.train())
    # In float32 the stock model's own gradients are off by 2e-4, so both are judged against it in float64.
    wide = copy.deepcopy(stock).double()
    wide.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[0, :-1], labels[0, 1:])
    truth, exact = step(wide, tokens, labels=tokens)

    expected, expected_gradients = step(stock, tokens, labels=tokens)
    actual, actual_gradients = step(patched, tokens, labels=tokens)
    assert actual.logits is None
    floor = 2 * torch.finfo(torch.float32).eps * truth.loss
    assert (actual.loss - truth.loss).abs() <= max(2 * (expected.loss - truth.loss).abs(), floor)
    assert actual_gradients.keys() == exact.keys()
    for name, wanted in exact.items():
        assert (actual_gradients[name] - wanted).norm() <= 2 * (expected_gradients[name] - wanted).norm(), name


@pytest.mark.exhaustive
def test_the_example_follows_the_stock_losses_with_less_memory(downloaded):
    # In float32 the stock run's own losses drift by 3e-5.
    output = python("examples/finetune_gpt2.py", "--steps=2", "--batch=4", "--length=128", "--dtype=float64")
    rows = re.findall(r"^(\S.*?) +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    stock, patched = ({row[0]: float(row[column]) for row in rows} for column in (1, 2))
    assert (stock.pop("calls that built logits"), patched.pop("calls that built logits")) == (3, 0)
    assert patched.pop("peak MiB") < stock.pop("peak MiB")
    assert len(stock) == 6
    assert patched == pytest.approx(stock, rel=1e-6)
