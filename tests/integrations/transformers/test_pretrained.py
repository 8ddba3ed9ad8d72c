import re

import pytest

from tests.integrations.transformers.support import assert_same_step, transformers, with_patched_copy
from tests.test_package import python

pytestmark = pytest.mark.exhaustive

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def downloaded():
    import huggingface_hub

    try:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            huggingface_hub.hf_hub_download(MODEL, name)
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        # A server that answers with an error is not the same as no network.
        if isinstance(error.__cause__, huggingface_hub.errors.HfHubHTTPError):
            raise
        pytest.skip(f"offline, and {MODEL} is not in the cache")


def test_distilgpt2_has_the_stock_loss_and_gradients(downloaded):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer("A kernel that never builds the logits leaves room for a longer batch.", return_tensors="pt")
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    assert_same_step(*with_patched_copy(stock), tokens.input_ids, labels=tokens.input_ids)


def test_the_example_follows_the_stock_losses_with_less_memory(downloaded):
    output = python("examples/finetune_gpt2.py", "--steps=2", "--batch=4", "--length=128")
    losses = [tuple(map(float, row)) for row in re.findall(r"^loss \d +(\S+) +(\S+)", output, re.MULTILINE)]
    stock_peak, patched_peak = map(int, re.search(r"^peak MiB +(\d+) +(\d+)", output, re.MULTILINE).groups())
    assert len(losses) == 2
    assert [patched for _, patched in losses] == pytest.approx([stock for stock, _ in losses], rel=1e-5)
    assert patched_peak < stock_peak
