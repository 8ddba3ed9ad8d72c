"""Each option of `patch` does what it says, against the stock model."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.integrations.transformers.support import (
    VOCABULARY,
    assert_same_step,
    assert_same_tensors,
    batch,
    step,
    tiny,
    with_patched_copy,
)
from tkernels.integrations.transformers import patch
from tkernels.offline.meter import Meter


def with_regularised_loss(model, label_smoothing, z_loss):
    def loss(logits, labels, *args, num_items_in_batch=None, **kwargs):
        counts = labels[:, 1:] != -100
        logits, labels = logits[:, :-1][counts], labels[:, 1:][counts]
        total = F.cross_entropy(logits, labels, label_smoothing=label_smoothing, reduction="sum")
        return (total + z_loss * logits.logsumexp(-1).square().sum()) / (num_items_in_batch or len(labels))

    model.loss_function = loss
    return model


@pytest.mark.parametrize(("label_smoothing", "z_loss", "count"), [(0.1, 0.0, None), (0.0, 0.01, None), (0.2, 0.1, 40)])
def test_label_smoothing_and_z_loss(label_smoothing, z_loss, count, backend):
    model = tiny("gemma2").to(backend.device)
    stock, patched = with_patched_copy(model, label_smoothing=label_smoothing, z_loss=z_loss)
    with_regularised_loss(stock, label_smoothing, z_loss)
    assert_same_step(stock, patched, **batch(backend.device), num_items_in_batch=count)


def test_without_smoothing_a_model_that_leaves_out_the_count_of_items_still_does():
    assert_same_step(*with_patched_copy(tiny("bart")), **batch(), num_items_in_batch=40)


def test_skip_ignored_halves_the_heads_products_when_half_is_a_prompt():
    arguments = batch(shape=(2, 8))
    arguments["labels"] = arguments["input_ids"].masked_fill(torch.arange(8) < 4, -100)
    flops = []
    for options in ({}, {"skip_ignored": True}):
        stock, patched = with_patched_copy(tiny(num_hidden_layers=0), **options)
        assert_same_step(stock, patched, **arguments)
        with FlopCounterMode(display=False) as counter:
            step(patched, **arguments)
        counts = counter.get_flop_counts()["Global"]
        flops.append(sum(count for op, count in counts.items() if op is not torch.ops.aten.bmm))
    assert flops[0] == 2 * flops[1] > 0


def test_skip_ignored_and_a_budget_on_the_kernels(kernels):
    models = with_patched_copy(tiny("phi").to(kernels.device), skip_ignored=True, memory_budget=2048)
    with Meter() as meter:
        assert_same_step(*models, **batch(kernels.device))
    assert meter.kernel_launches > 0


def test_memory_budget_lowers_the_peak():
    tokens, vocabulary = 512, 2048
    arguments = batch(shape=(tokens // 8, 8), vocabulary=vocabulary)
    logits_bytes, peaks, found = 4 * tokens * vocabulary, [], []
    for budget in (None, logits_bytes // 32):
        _, patched = with_patched_copy(tiny(vocab_size=vocabulary, num_hidden_layers=0), memory_budget=budget)
        with Meter() as meter:
            found.append(step(patched, **arguments)[1])
        peaks.append(meter.peak_bytes)
    assert peaks[1] < logits_bytes / 2 < peaks[0]
    assert_same_tensors(*found)


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("fused_eval", [False, True])
@torch.inference_mode()
def test_an_evaluation_gives_the_stock_loss_and_logits_only_if_it_is_not_fused(fused_eval, backend):
    models = with_patched_copy(tiny("gemma2").to(backend.device), fused_eval=fused_eval, label_smoothing=0.2, z_loss=1)
    expected, actual = (model.eval()(**batch(backend.device)) for model in models)
    assert (actual.logits is None) == fused_eval
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("training", [False, True])
def test_skip_logits_decides_for_one_call(training):
    stock, patched = with_patched_copy(tiny().train(training))
    with torch.set_grad_enabled(training):
        output = patched(**batch(), skip_logits=not training)
    assert (output.logits is not None) == training
    torch.testing.assert_close(output.loss, stock(**batch()).loss, rtol=1e-6, atol=0)
    with torch.no_grad():
        assert patched(batch()["input_ids"], skip_logits=True).logits is not None


def test_a_step_that_asks_for_logits_does_not_drop_an_option():
    _, patched = with_patched_copy(tiny(), z_loss=0.1)
    with pytest.raises(ValueError, match=r"cannot apply.*skip_logits=False"):
        patched(**batch(), skip_logits=False).loss.backward()


@pytest.mark.filterwarnings("error:tkernels")
def test_generate_gets_logits_under_fused_eval():
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = with_patched_copy(tiny().eval(), fused_eval=True)
    # Seq2SeqTrainer passes the labels on.
    expected, actual = (model.generate(**batch(), **options) for model in models)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.filterwarnings("ignore:tkernels saves nothing")
@pytest.mark.parametrize("option", ["label_smoothing", "z_loss"])
@pytest.mark.parametrize(("training", "fused_eval"), [(False, False), (False, True), (True, False)])
def test_a_backward_that_would_lack_an_option_raises(option, training, fused_eval):
    """In evaluation mode, or in training without labels. The values alone are right, and may be looked at."""
    models = with_patched_copy(tiny().train(training), fused_eval=fused_eval, **{option: 0.1})
    expected, actual = (model(**batch() | ({"labels": None} if training else {}))[0] for model in models)
    torch.testing.assert_close(actual, expected)
    with pytest.raises(ValueError, match="cannot apply.*" + ("got no labels" if training else r"model\.train\(\)")):
        actual.sum().backward()


@pytest.mark.filterwarnings("ignore:tkernels saves nothing")
def test_so_does_one_through_the_head_of_a_copy_but_not_through_a_copy_of_the_head():
    _, patched = with_patched_copy(tiny(), z_loss=0.1)
    twin, head = pickle.loads(pickle.dumps(patched)), copy.deepcopy(patched.lm_head)
    head(torch.ones(16)).sum().backward()
    with pytest.raises(ValueError, match=r"cannot apply.*outside the patched forward"):
        twin.lm_head(torch.ones(16)).sum().backward()


@pytest.mark.filterwarnings("error:tkernels")
def test_a_trainer_of_trl_that_passes_labels_and_reads_the_logits_gets_them():
    """As SFTTrainer did up to TRL 1.0."""
    exec("def compute_loss(model, inputs): return model(**inputs).logits", trl := {"__name__": "trl.sft_trainer"})
    stock, patched = with_patched_copy(tiny())
    with pytest.warns(UserWarning, match="trl.sft_trainer.compute_loss reads the model's logits"):
        assert torch.equal(trl["compute_loss"](patched, batch()), stock(**batch()).logits)


@pytest.mark.filterwarnings("error:tkernels")
def test_the_backbone_alone_may_train_beside_the_options():
    _, patched = with_patched_copy(tiny(), z_loss=0.1)
    forward = patched.forward
    patched.forward = functools.wraps(forward)(lambda **given: forward(**given))
    patched.model(batch()["input_ids"]).last_hidden_state.sum().backward()
    assert patched.model.norm.weight.grad.any()


def test_copies_keep_the_options_and_patching_again_replaces_them():
    stock, patched = with_patched_copy(tiny(), label_smoothing=0.3)
    smoothed = with_regularised_loss(copy.deepcopy(stock), 0.3, 0.0)
    assert_same_step(smoothed, pickle.loads(pickle.dumps(patched)), **batch())
    patch(patched)
    assert_same_step(stock, patched, **batch())


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("label_smoothing", 1.5, ValueError),
        ("z_loss", -1.0, ValueError),
        ("memory_budget", 0, ValueError),
        ("memory_budget", "1GB", TypeError),
        ("skip_ignored", "no", TypeError),
        ("fused_eval", None, TypeError),
    ],
)
def test_a_bad_option_raises_and_leaves_the_model_alone(name, value, error):
    model = tiny()
    with pytest.raises(error, match=name):
        patch(model, **{name: value})
    assert model(**batch()).logits.shape[-1] == VOCABULARY


def test_taking_the_result_for_the_model_says_that_patch_works_in_place():
    fusion = patch(tiny())
    with pytest.raises(AttributeError, match=r"no attribute 'to'\. patch works in place"):
        fusion.to("cpu")
    with pytest.raises(TypeError, match="patch works in place"):
        fusion(**batch())
    assert pickle.loads(pickle.dumps(fusion)) == copy.deepcopy(fusion) == fusion
