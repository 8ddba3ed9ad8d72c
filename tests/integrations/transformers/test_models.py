"""A patched model gives the stock model's loss and gradients, however it is called."""

import doctest

import pytest
import torch

import tkernels as tk
from tests.integrations.transformers.support import (
    CONFIGS,
    VOCABULARY,
    assert_same_step,
    batch,
    gradients,
    pair,
    step,
    tiny,
    with_patched_copy,
)
from tkernels.integrations.transformers import Fusion, patch
from tkernels.offline.meter import Meter

FUSED = {
    "gemma2": Fusion(1.0, 1.5, False),
    "cohere": Fusion(0.5, None, False),
    "granite": Fusion(0.25, None, False),
    "phi": Fusion(1.0, None, True),
    "bert": Fusion(1.0, None, True),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_loss_and_gradients_are_the_stock_models(name):
    assert_same_step(*pair(name), **batch())


@pytest.mark.parametrize("name", ["tied llama", "gemma2", "granite", "phi"])
@pytest.mark.versions
def test_the_kernels_give_them_too(name, kernels):
    stock, patched = (model.to(kernels.device) for model in pair(name))
    with Meter() as meter:
        assert_same_step(stock, patched, **batch(kernels.device))
    assert meter.kernel_launches > 0


@pytest.mark.parametrize("name", CONFIGS)
def test_patch_says_what_it_fused(name):
    assert patch(tiny(name)) == FUSED.get(name, Fusion(1.0, None, False))


def test_a_scale_before_a_softcap_is_fused_with_it():
    stock = tiny("gemma2")
    causal_loss = stock.loss_function
    stock.loss_function = lambda logits, *args, **kwargs: causal_loss(2 * logits, *args, **kwargs)
    stock, patched = with_patched_copy(stock)
    assert patch(patched) == Fusion(2.0, 3.0, False)
    assert_same_step(stock, patched, **batch())


def test_the_docstring_example():
    example = doctest.DocTestParser().get_doctest(patch.__doc__, {"patch": patch, "torch": torch}, "patch", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.slow
def test_a_step_needs_less_memory_than_the_logits_alone():
    sequences, length, vocabulary = 1024, 8, 2048
    peaks = []
    for model in with_patched_copy(tiny(vocab_size=vocabulary), memory_budget=2**24):
        with Meter() as meter:
            step(model, **batch(shape=(sequences, length), vocabulary=vocabulary))
        peaks.append(meter.peak_bytes / (4 * sequences * length * vocabulary))
    assert peaks[0] > 2
    assert peaks[1] < 1


@pytest.mark.versions
def test_the_other_outputs_are_kept():
    actual, expected = assert_same_step(*pair("mixtral"), **batch(), output_hidden_states=True)
    assert type(actual) is type(expected)
    assert list(actual) == [name for name in expected if name != "logits"]
    assert torch.equal(actual.aux_loss, expected.aux_loss)
    assert torch.equal(actual.hidden_states[-1], expected.hidden_states[-1])


@pytest.mark.parametrize("count", [40, torch.tensor(40), torch.tensor([40])], ids=["int", "0-d", "DataParallel's"])
def test_num_items_in_batch_is_the_denominator(count):
    assert_same_step(*pair(), **batch(), num_items_in_batch=count)


def test_a_batch_without_labelled_tokens_gives_0():
    _, patched = pair()
    output, found = step(patched, batch()["input_ids"], labels=torch.full((2, 7), -100))
    assert output.loss == 0
    assert not torch.cat([value.flatten() for value in found.values()]).any()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_trainers_count_of_0_leaves_a_gradient_of_0_as_in_the_stock_model(backend, label_smoothing):
    tokens = batch(backend.device)["input_ids"]
    for model in with_patched_copy(tiny("phi").to(backend.device), label_smoothing=label_smoothing):
        _, found = step(model, tokens, labels=torch.full_like(tokens, -100), num_items_in_batch=backend.tensor(0))
        assert not torch.cat([value.flatten() for value in found.values()]).any()


@pytest.mark.parametrize("name", ["llama", "gpt2", "trocr"])
@pytest.mark.versions
def test_shift_labels_is_taken_as_the_stock_model_takes_it(name):
    assert_same_step(*pair(name), **batch(), shift_labels=batch(seed=1)["labels"])


def test_logits_to_keep():
    assert_same_step(*pair(), **batch(), logits_to_keep=3, shift_labels=batch(seed=1, shape=(2, 3))["input_ids"])


def test_labels_that_do_not_fit_raise_as_they_do_unpatched():
    for model in pair():
        with pytest.raises(ValueError, match="target"):
            model(**batch(), logits_to_keep=3)


@pytest.mark.parametrize("label", [-1, VOCABULARY, 2**32])
def test_a_bad_label_stops_a_step_as_it_does_unpatched(label):
    stock, patched = pair()
    arguments = batch()
    arguments["labels"][1, 3] = label
    with pytest.raises(IndexError):
        stock(**arguments)
    with pytest.raises(IndexError, match=f"is {label}, but a label"):
        patched(**arguments)
    with tk.configure(check=False), pytest.raises(RuntimeError, match=r"^tkernels: .*label"):
        patched(**arguments)


def test_the_labels_at_both_ends_of_the_vocabulary_pass_and_one_that_the_shift_drops_is_not_read():
    arguments = batch()
    arguments["labels"][1, :3] = torch.tensor([-1, 0, VOCABULARY - 1])
    with tk.configure(check=False):
        assert_same_step(*pair(), **arguments)


def test_the_patch_adds_no_wait_for_the_device(kernels, monkeypatch):
    models = [model.to(kernels.device) for model in pair()]
    # On the CPU, where it costs nothing, the patch does look at the labels.
    for model in models:
        model.lm_head.register_forward_hook(lambda *_: monkeypatch.setattr(torch.Tensor, "is_cpu", False))
    syncs = []
    for model in models:
        with Meter() as meter:
            model(**batch(kernels.device))
        monkeypatch.delattr(torch.Tensor, "is_cpu")
        syncs.append(meter.syncs)
    assert syncs[1] == syncs[0]


def test_another_ignore_index():
    tokens = batch()["input_ids"]
    assert_same_step(*pair(), tokens, labels=tokens, ignore_index=int(tokens[0, 3]))


def test_labels_by_position():
    tokens, labels = batch().values()
    assert_same_step(*pair(), tokens, None, None, None, None, labels)


def test_a_direct_call_of_forward():
    stock, patched = pair()
    output = patched.forward(**batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, stock(**batch()).loss)


@pytest.mark.versions
def test_a_tuple_keeps_its_positions():
    expected, actual = (model(**batch(), return_dict=False, output_hidden_states=True) for model in pair())
    assert (len(actual), actual[1]) == (len(expected), None)
    torch.testing.assert_close((actual[0], actual[2]), (expected[0], expected[2]))


@pytest.mark.filterwarnings("error:tkernels")
@torch.no_grad()
def test_evaluation_gets_real_logits():
    expected, actual = (model.eval()(**batch()) for model in pair("gemma2"))
    assert torch.equal(actual.logits, expected.logits)
    assert torch.equal(actual.loss, expected.loss)


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.versions
def test_generate_gets_real_logits(training):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.train(training).generate(batch()["input_ids"], **options) for model in pair())
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(stock, patched, **batch())


def test_a_frozen_head():
    stock, patched = pair("phi")
    for model in (stock, patched):
        model.lm_head.requires_grad_(False)
    assert_same_step(stock, patched, **batch())
    assert patched.lm_head.weight.grad is None


@pytest.mark.parametrize("mode", ["autocast", "weights"])
def test_bfloat16_is_as_accurate_as_the_stock_model(mode, backend):
    def loss_and_gradient(model, narrow):
        model.to(backend.device, torch.bfloat16 if narrow and mode == "weights" else torch.float32).zero_grad()
        with torch.autocast(backend.device, torch.bfloat16, enabled=narrow and mode == "autocast"):
            output = model(**batch(backend.device))
        output.loss.backward()
        return output, torch.cat([value.flatten() for value in gradients(model).values()])

    stock, patched = pair("tied llama")
    _, exact = loss_and_gradient(stock, narrow=False)
    expected, expected_gradient = loss_and_gradient(stock, narrow=True)
    actual, actual_gradient = loss_and_gradient(patched, narrow=True)
    assert (actual.logits, actual.loss.dtype, actual_gradient.dtype) == (None, torch.float32, expected_gradient.dtype)
    torch.testing.assert_close(actual.loss, expected.loss, rtol=torch.finfo(torch.bfloat16).eps / 8, atol=0)
    assert (actual_gradient - exact).norm() <= 2 * (expected_gradient - exact).norm()
