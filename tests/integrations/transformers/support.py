import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tkernels.integrations.transformers import patch  # noqa: E402

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
    # The default leaves the logits so near 0 that a wrong scale or softcap would hardly show.
    "initializer_range": 0.3,
}
LLAMA_LIKE = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": ("llama", LLAMA_LIKE),
    "tied llama": ("llama", {**LLAMA_LIKE, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", {**LLAMA_LIKE, "final_logit_softcapping": 1.5}),
    "cohere": ("cohere", {**LLAMA_LIKE, "logit_scale": 0.5}),
    "granite": ("granite", {**LLAMA_LIKE, "logits_scaling": 4.0}),
    "qwen3": ("qwen3", LLAMA_LIKE),
    "phi": ("phi", {"intermediate_size": 24}),
    "mixtral": ("mixtral", {**LLAMA_LIKE, "num_local_experts": 4, "output_router_logits": True}),
    # Its head lies deeper, behind another layer.
    "bert": ("bert", {"intermediate_size": 24, "is_decoder": True}),
    # It calls CrossEntropyLoss itself, on labels that it does not shift.
    "trocr": ("trocr", {"decoder_ffn_dim": 24}),
}


def tiny(name="llama", **changes):
    model_type, options = CONFIGS.get(name, (name, {}))
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **options, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def with_patched_copy(stock):
    patched = copy.deepcopy(stock)
    patch(patched)
    return stock, patched


def pair(name="llama", **changes):
    return with_patched_copy(tiny(name, **changes))


def batch(device="cpu", seed=0, shape=(2, 7), vocabulary=VOCABULARY):
    tokens = torch.randint(3, vocabulary, shape, generator=torch.Generator().manual_seed(seed)).to(device)
    labels = tokens.clone()
    labels[0, : 2 + seed] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return {name: value.grad for name, value in model.named_parameters() if value.grad is not None}


def step(model, *args, **kwargs):
    """The output and the gradients of one step, with the same dropout for every model."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(*args, **kwargs)
    (3 * output[0]).sum().backward()
    return output, gradients(model)


def assert_same_tensors(actual, expected, tolerance=1e-5):
    """Each by relative norm. The floor is for gradients that are 0 but for rounding, such as a key's bias."""
    assert actual.keys() == expected.keys()
    floor = 1e-7 * max(value.norm() for value in expected.values())
    assert floor > 0
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= tolerance * wanted.norm() + floor, name


def assert_same_step(stock, patched, *args, **kwargs):
    expected, expected_gradients = step(stock, *args, **kwargs)
    actual, actual_gradients = step(patched, *args, **kwargs)
    assert expected.logits is not None
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-6, atol=0)
    assert_same_tensors(
        *(
            {name.removeprefix("_orig_mod."): value for name, value in side.items()}
            for side in (actual_gradients, expected_gradients)
        )
    )
    return actual, expected
