"""The patch belongs to one instance, follows it through copies and changes, and comes off without a trace."""

import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations.transformers.support import (
    VOCABULARY,
    assert_same_step,
    batch,
    pair,
    tiny,
    transformers,
)
from tkernels.integrations.transformers import Fusion, patch, unpatch


def attributes(model):
    return [(type(module), set(vars(module)), len(module._forward_pre_hooks)) for module in model.modules()]


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("times", [0, 1, 2])
def test_unpatch_leaves_no_trace(times):
    model = tiny()
    expected, before = model(**batch()), attributes(model)
    for _ in range(times):
        patch(model)
        assert model(**batch()).logits is None
    unpatch(model)
    assert attributes(model) == before
    assert torch.equal(model(**batch()).logits, expected.logits)


def test_patching_changes_no_state():
    # A forward on a short sequence would switch BigBird to full attention for good.
    model = tiny("big_bird", intermediate_size=24, is_decoder=True).eval()
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    patch(model)
    assert model.bert.attention_type == "block_sparse"
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.versions
def test_a_model_without_weights_can_be_patched():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Gemma2Config())
        assert patch(model) == Fusion(1.0, 30.0, False)


@pytest.mark.versions
def test_a_model_can_be_patched_inside_and_around_compiled_wrappers():
    stock, model = tiny("granite"), tiny("granite")
    model.model = torch.compile(model.model, backend="eager")
    assert patch(torch.compile(model, backend="eager")).scale == 0.25
    with torch.compiler.set_stance("force_eager"):
        output = model(**batch())
    assert output.logits is None
    torch.testing.assert_close(output.loss, stock(**batch()).loss)


def test_the_signature_of_forward_is_kept():
    stock, patched = pair()
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
@pytest.mark.versions
def test_a_copy_is_patched_and_independent(clone):
    stock, patched = pair("gemma2")
    twin = clone(patched)
    unpatch(patched)
    for parameter in patched.parameters():
        torch.nn.init.zeros_(parameter)
    assert_same_step(stock, twin, **batch())


@pytest.mark.versions
def test_save_pretrained_writes_the_stock_models_files(tmp_path):
    folders = tmp_path / "stock", tmp_path / "patched"
    for model, folder in zip(pair("tied llama"), folders, strict=True):
        model.save_pretrained(folder)
    expected, actual = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in folders)
    assert "model.safetensors" in actual
    assert actual == expected


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    _, patched = pair()
    patched(**batch())
    weight = weakref.ref(patched.lm_head.weight)
    gc.disable()
    try:
        del patched
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["llama", "tied llama", "phi"])
def test_embeddings_resized_after_patching(name):
    stock, patched = pair(name)
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(2 * VOCABULARY, mean_resizing=False)
    assert_same_step(stock, patched, **batch(vocabulary=2 * VOCABULARY))
    unpatch(patched)
    assert attributes(patched) == attributes(stock)


@pytest.mark.parametrize("order", ["before", "after"])
def test_another_wrapper_of_forward_keeps_running(order):
    stock, model = tiny(), tiny()
    calls = []

    def wrap():
        forward = model.forward
        model.forward = functools.wraps(forward)(lambda **kwargs: calls.append(1) or forward(**kwargs))

    for action in (wrap, lambda: patch(model))[:: 1 if order == "before" else -1]:
        action()
    assert_same_step(stock, model, **batch())
    unpatch(model)
    assert model(**batch()).logits is not None
    patch(model)
    assert_same_step(stock, model, **batch())
    assert len(calls) == 3


def test_an_exception_in_forward_leaves_nothing_behind():
    stock, patched = pair()
    with pytest.raises(IndexError):
        patched(torch.tensor([[VOCABULARY]]), labels=torch.tensor([[0]]))
    with torch.no_grad():
        assert patched.eval()(**batch()).logits is not None
    assert_same_step(stock, patched.train(), **batch())


@pytest.mark.filterwarnings("ignore:tkernels saves nothing")
def test_a_patched_teacher_can_run_inside_a_patched_students_step():
    stock, student = pair()
    _, teacher = pair("phi")
    seen = []
    student.model.register_forward_hook(
        lambda *_: seen.extend(teacher.train(mode)(**batch()) for mode in (False, True))
    )
    assert_same_step(stock, student, **batch())
    assert [output.logits is None for output in seen] == [False, True]


def test_threads_keep_their_own_labels():
    stock, patched = pair()
    both_have_labels = threading.Barrier(2, timeout=60)

    @patched.model.register_forward_pre_hook
    def meet(*_):
        both_have_labels.wait()

    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda seed: patched(**batch(seed=seed)).loss, (0, 1)))
    torch.testing.assert_close(actual, [stock(**batch(seed=seed)).loss for seed in (0, 1)])


def replicate(module, scale):
    """As DataParallel does for each GPU, but with weights that tell the replica from the original."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = replicate(child, scale)
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else scale * parameter)
    return replica


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_data_parallel_replica_uses_its_own_weights(training):
    expected, actual = (replicate(model.train(training), 2)(**batch()) for model in pair())
    assert (actual.logits is None) == training
    torch.testing.assert_close(actual.loss, expected.loss)
