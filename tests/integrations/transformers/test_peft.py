import pytest
import torch

from tests.integrations.transformers.support import assert_same_step, batch, gradients, pair, tiny
from tkernels.integrations.transformers import patch, unpatch

peft = pytest.importorskip("peft")


NEW_TOKENS = {
    "modules_to_save": ("phi", {"modules_to_save": ["lm_head"]}),
    "tied modules_to_save": ("tied llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "trainable tokens": ("tied llama", {"trainable_token_indices": [3, 40, 96]}),
}
each_way_to_add_tokens = pytest.mark.parametrize("way", NEW_TOKENS)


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


@pytest.mark.versions
def test_prompt_tuning_which_lengthens_the_labels():
    def with_prompt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    assert_same_step(*map(with_prompt, pair()), **batch())


def test_a_wrapper_that_reads_the_logits_gets_them_and_is_named():
    def with_context(model):
        masks = {"cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
        return peft.get_peft_model(model, peft.CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=[1, 2, 3, 4], **masks))

    stock, patched = map(with_context, pair())
    arguments = {**batch(), "attention_mask": torch.ones(2, 7, dtype=torch.long)}
    with pytest.warns(UserWarning, match=r"saves nothing.*peft\..* reads the model's logits"):
        assert torch.equal(patched(**arguments).loss, stock(**arguments).loss)


def with_new_tokens(way, patch_first=False):
    name, options = NEW_TOKENS[way]
    models = [
        with_lora(model, target_modules=["q_proj"], **options)
        for model in (pair(name) if patch_first else (tiny(name), tiny(name)))
    ]
    for model in models:
        # The trainable copies start equal to the originals, where using those would not show.
        torch.manual_seed(0)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().add_(0.1 * torch.randn_like(parameter))
    if not patch_first:
        patch(models[1])
    return models


@each_way_to_add_tokens
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("error:tkernels")
def test_a_head_with_new_tokens(way, patch_first, backend):
    stock, patched = (model.to(backend.device) for model in with_new_tokens(way, patch_first))
    assert_same_step(stock, patched, **batch(backend.device))
    assert any("modules_to_save" in name or "tokens_delta" in name for name in gradients(patched))
    unpatch(patched)
    assert torch.equal(patched(**batch(backend.device)).logits, stock(**batch(backend.device)).logits)


@each_way_to_add_tokens
@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.versions
def test_such_a_head_follows_the_adapter_as_it_is_disabled_and_merged(way):
    stock, patched = with_new_tokens(way)
    with stock.disable_adapter(), patched.disable_adapter():
        expected, actual = stock(**batch()), patched(**batch())
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-6, atol=0)
    assert not torch.allclose(actual.loss, assert_same_step(stock, patched, **batch())[0].loss)
    assert_same_step(*(model.merge_and_unload().train().requires_grad_() for model in (stock, patched)), **batch())


def test_lora_on_the_head_is_refused():
    with pytest.raises(ValueError, match="its head is a peft"):
        patch(with_lora(tiny(), target_modules=["lm_head"]))


def test_one_added_later_is_refused_until_it_is_merged():
    stock, patched = (with_lora(model, target_modules=["lm_head"]) for model in pair())
    with pytest.raises(ValueError, match="its head is a peft"):
        patched(**batch())
    with torch.no_grad():
        assert torch.equal(patched.eval()(**batch()).logits, stock.eval()(**batch()).logits)
    assert_same_step(*(model.merge_and_unload().train().requires_grad_() for model in (stock, patched)), **batch())
