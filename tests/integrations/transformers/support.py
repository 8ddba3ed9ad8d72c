import copy

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers")

import tkernels as tk  # noqa: E402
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
SEQ2SEQ = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "decoder_start_token_id": 1,
    "max_position_embeddings": 16,
}
FAMILIES = {
    **{name: (name, SEQ2SEQ) for name in ("bart", "mbart", "marian", "pegasus")},
    "t5": ("t5", {"d_ff": 24, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1}),
    "esm": ("esm", {"intermediate_size": 24}),
    # Without dropout, which would differ between ranks.
    "untied esm": (
        "esm",
        {
            "intermediate_size": 24,
            "tie_word_embeddings": False,
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": 0.0,
        },
    ),
    "distilbert": ("distilbert", {"hidden_dim": 24}),
    "modernbert": ("modernbert", {"intermediate_size": 24}),
    "sparse modernbert": ("modernbert", {"intermediate_size": 24, "sparse_prediction": True}),
}


def tiny(name="llama", **changes):
    model_type, options = {**CONFIGS, **FAMILIES}.get(name, (name, {}))
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **options, **changes})
    family = "CausalLM" if name not in FAMILIES else "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{family}").from_config(config).train()
    # The biases of the logits start at 0, where leaving one out would not show.
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if key.endswith("bias") and tensor.numel() == config.vocab_size:
            torch.nn.init.normal_(tensor)
    return model


def with_patched_copy(stock, **options):
    patched = copy.deepcopy(stock)
    patch(patched, **options)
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


def stock_stats(logits, labels, shifts=True):
    """Place i is about label i."""
    counts = labels != -100
    if shifts:
        logits = F.pad(logits[:, :-1], (0, 0, 1, 0))
        counts = counts & (torch.arange(labels.shape[1], device=labels.device) > 0)
    log_p = logits.log_softmax(-1)
    return tk.TokenStats(
        log_prob=log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * counts,
        entropy=-(log_p.exp() * log_p).sum(-1) * counts,
        logsumexp=logits.logsumexp(-1) * counts,
        argmax=logits.argmax(-1).masked_fill(~counts, -1),
    )


def own_loss(stats):
    """Each statistic that has a gradient gets another one at each token."""
    present = [value for value in (stats.log_prob, stats.entropy, stats.logsumexp) if value is not None]
    weights = torch.arange(present[0].numel(), device=present[0].device).view(present[0].shape)
    return sum(((weights + index).cos() * value).mean() for index, value in enumerate(present))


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
