"""Seq2seq, masked and image-text models, and what they do that causal models do not."""

import pytest
import torch

import tkernels as tk
from tests.integrations.transformers.support import (
    FAMILIES,
    LLAMA_LIKE,
    SIZES,
    VOCABULARY,
    assert_same_step,
    batch,
    pair,
    step,
    tiny,
    transformers,
    with_patched_copy,
)
from tkernels.integrations.transformers import Fusion, patch
from tkernels.offline.meter import Meter


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.versions
def test_loss_and_gradients_are_the_stock_models(name):
    stock, patched = pair(name)
    assert patch(patched).bias == (name != "t5")
    assert_same_step(stock, patched, **batch())


@pytest.mark.parametrize("name", ["bart", "esm", "sparse modernbert"])
def test_the_kernels_give_them_too(name, kernels):
    stock, patched = (model.to(kernels.device) for model in pair(name))
    with Meter() as meter:
        assert_same_step(stock, patched, **batch(kernels.device))
    assert meter.kernel_launches > 0


@pytest.mark.versions
def test_whisper_with_a_sound():
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.WhisperConfig(
        **SIZES, **layers, decoder_attention_heads=2, decoder_start_token_id=1, num_mel_bins=4, max_source_positions=5
    )
    models = with_patched_copy(transformers.WhisperForConditionalGeneration(config).train())
    assert_same_step(*models, torch.randn(2, 4, 10), labels=batch()["labels"])


@pytest.mark.versions
def test_llava_with_an_image():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=4, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SIZES, **LLAMA_LIKE), image_token_index=1
    )
    arguments = batch()
    arguments["input_ids"][:, 0] = 1
    models = with_patched_copy(transformers.LlavaForConditionalGeneration(config).train())
    assert_same_step(*models, **arguments, pixel_values=torch.randn(2, 3, 4, 4))


def test_a_later_bias_is_read_at_each_step():
    stock, patched = pair("bart")
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(2 * VOCABULARY, mean_resizing=False)
        model.final_logits_bias.normal_()
    assert_same_step(stock, patched, **batch(vocabulary=2 * VOCABULARY))


def test_a_later_bias_adds_to_the_heads_own():
    stock = tiny("bart")
    stock.lm_head.bias = torch.nn.Parameter(torch.randn(VOCABULARY))
    assert_same_step(*with_patched_copy(stock), **batch())


def test_a_later_bias_is_found_on_the_meta_device():
    with torch.device("meta"):
        assert patch(transformers.BartForConditionalGeneration(tiny("bart").config)) == Fusion(1.0, None, True)


def test_a_copy_of_the_later_bias_passes_only_if_it_is_equal():
    """A model that is spread over devices adds a copy."""

    def add_a_copy(offset):
        def hook(*_):
            patched.final_logits_bias = patched.final_logits_bias + offset

        return patched.lm_head.register_forward_hook(hook)

    stock, patched = pair("bart")
    with add_a_copy(0):
        assert_same_step(stock, patched, **batch())
    with (
        add_a_copy(torch.arange(VOCABULARY)),
        pytest.raises(ValueError, match="bias that follows its head has changed"),
    ):
        patched(**batch())


@pytest.mark.parametrize("name", ["llama", "bart", "esm"])
def test_a_bias_from_a_hook_is_refused(name):
    _, patched = pair(name)
    patched.get_output_embeddings().register_forward_hook(lambda _, args, logits: logits + torch.ones(VOCABULARY))
    with pytest.raises(ValueError, match="a hook adds to its logits"):
        patched(**batch())


def test_sparse_prediction_without_a_masked_token_gives_0():
    _, patched = pair("sparse modernbert")
    output, _ = step(patched, batch()["input_ids"], labels=torch.full((2, 7), -100))
    assert output.loss == 0


def test_sparse_prediction_turned_off_after_patching_is_refused():
    _, patched = pair("sparse modernbert")
    patched.sparse_prediction = False
    with pytest.raises(ValueError, match="changed the labels"):
        patched(**batch())


def test_an_unsigned_label_that_would_wrap_to_the_ignore_index_stops_the_step():
    _, patched = pair("distilbert")
    tokens, labels = batch().values()
    with tk.configure(check=False):
        assert patched(tokens, labels=tokens.to(torch.uint64)).loss.isfinite()
        with pytest.raises(RuntimeError, match=r"tkernels: .*label"):
            patched(tokens, labels=labels.view(torch.uint64))
