import copy
import gc

import pytest
import torch

from tests.integrations.transformers.support import (
    VOCABULARY,
    assert_same_step,
    assert_same_tensors,
    batch,
    gradients,
    pair,
    step,
    tiny,
    transformers,
    with_patched_copy,
)

pytestmark = pytest.mark.slow

# The patch never meets the layers, and they are most of the time that compiling takes.
NO_LAYERS = {"num_hidden_layers": 0}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_through_inductor_and_the_kernels(kernels):
    stock, patched = (model.to(kernels.device) for model in pair("gemma2", **NO_LAYERS))
    compiled = torch.compile(patched, fullgraph=True)
    assert_same_step(stock, compiled, **batch(kernels.device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(stock, compiled, **batch(kernels.device, seed=1))
        # On a GPU a failed assertion ends the use of the device.
        if kernels.device == "cpu":
            arguments = batch()
            arguments["labels"][1, 3] = -1
            with pytest.raises(RuntimeError, match=r"tkernels: .*label"):
                compiled(**arguments)


def test_dynamic_shapes_and_a_count_of_items():
    stock, patched = pair("granite")
    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(stock, compiled, **batch(), num_items_in_batch=torch.tensor(30))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(stock, compiled, **batch(shape=(3, 5)), num_items_in_batch=torch.tensor(40))


@pytest.mark.parametrize("name", ["esm", pytest.param("bart", marks=pytest.mark.exhaustive)])
def test_options_and_a_later_bias(name):
    _, patched = with_patched_copy(tiny(name, **NO_LAYERS), label_smoothing=0.1, z_loss=0.01, skip_ignored=True)
    models = copy.deepcopy(patched), torch.compile(patched, backend="eager")
    expected, actual = (step(model, **batch(), num_items_in_batch=torch.tensor(30)) for model in models)
    torch.testing.assert_close(actual[0].loss, expected[0].loss, rtol=1e-6, atol=0)
    assert_same_tensors(gradients(patched), expected[1])


def test_the_compiler_takes_a_later_bias_that_is_a_buffer():
    """The graph breaks only where the model builds its own CrossEntropyLoss."""
    _, patched = pair("bart", **NO_LAYERS, decoder_layers=0)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="loss_fct"):
        torch.compile(patched, fullgraph=True, backend="eager")(**batch())


@pytest.mark.filterwarnings("ignore:tkernels saves nothing")
def test_compiled_code_keeps_trainers_predictions_and_refuses_to_drop_an_option(tmp_path):
    _, patched = with_patched_copy(tiny(**NO_LAYERS), fused_eval=True, z_loss=0.1)
    compiled = torch.compile(patched, backend="eager")
    trainer = transformers.Trainer(patched, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    compiled.eval()
    found = [trainer.prediction_step(compiled, batch(), only_loss)[1] for only_loss in (True, False)]
    assert (found[0], found[1].shape) == (None, (2, 7, VOCABULARY))
    with pytest.raises(ValueError, match=r"cannot apply.*got no labels"):
        compiled.train()(batch()["input_ids"]).logits.sum().backward()
    torch.compile(patched.model, backend="eager", fullgraph=True)(batch()["input_ids"])[0].sum().backward()


@pytest.mark.exhaustive
def test_changes_after_compiling_are_noticed():
    stock, patched = pair("granite", **NO_LAYERS)
    # The step and its stand-in must also survive a break in the graph.
    patched.lm_head.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(patched, backend="eager")
    assert_same_step(stock, compiled, **batch())
    # The compiler's garbage still holds that step's graph, which knows the embedding's old shape.
    gc.collect()
    for model in (stock, patched):
        torch.manual_seed(0)
        model.resize_token_embeddings(2 * VOCABULARY, mean_resizing=False)
    assert_same_step(stock, compiled, **batch(vocabulary=2 * VOCABULARY))
    with pytest.warns(UserWarning, match="saves nothing"):
        assert compiled(batch()["input_ids"]).logits is not None
    patched.config.logits_scaling = 2.0
    with pytest.raises(ValueError, match="patch it again"):
        compiled(**batch())
