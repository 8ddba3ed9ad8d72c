import pytest
import torch

from tests.integrations.transformers.support import assert_same_step, batch, pair, tiny
from tkernels.integrations.transformers import patch, unpatch

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.versions

ON_THE_HEAD = [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}]


def with_lora(model, **options):
    torch.manual_seed(0)
    # By default an adapter starts at 0, where bypassing it would not show.
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **options))


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_elsewhere_in_the_model(order):
    models = pair() if order == "after" else (tiny(), tiny())
    stock, patched = (with_lora(model, target_modules=["q_proj", "up_proj"]) for model in models)
    if order == "before":
        patch(patched)
    assert_same_step(stock, patched, **batch())
    unpatch(patched)
    assert patched(**batch()).logits is not None


def test_prompt_tuning_which_lengthens_the_labels():
    def with_prompt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    assert_same_step(*map(with_prompt, pair()), **batch())


@pytest.mark.parametrize("options", ON_THE_HEAD, ids=["lora", "modules_to_save"])
def test_an_adapter_on_the_head_is_refused(options):
    with pytest.raises(ValueError, match="its head is a peft"):
        patch(with_lora(tiny(), **options))


@pytest.mark.parametrize("options", ON_THE_HEAD, ids=["lora", "modules_to_save"])
def test_one_added_later_is_refused_until_it_is_merged(options):
    stock, patched = (with_lora(model, **options) for model in pair())
    with pytest.raises(ValueError, match="its head is a peft"):
        patched(**batch())
    with torch.no_grad():
        assert torch.equal(patched.eval()(**batch()).logits, stock.eval()(**batch()).logits)
    assert_same_step(*(model.merge_and_unload().train().requires_grad_() for model in (stock, patched)), **batch())
