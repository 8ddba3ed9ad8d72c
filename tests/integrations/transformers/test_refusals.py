"""Whatever is done to a model, before or after the patch, takes effect, raises or warns."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations.transformers.support import VOCABULARY, assert_same_step, batch, pair, tiny, transformers
from tkernels.integrations.transformers import patch


class QuantisedLinear(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight.round())


class QuantisedTensor(torch.Tensor):
    pass


def quantise_the_layer(model):
    model.lm_head = QuantisedLinear(16, VOCABULARY)


def quantise_the_weight(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().as_subclass(QuantisedTensor))


def replace_the_heads_forward(model):
    model.lm_head.forward = lambda input: F.linear(input, model.lm_head.weight.round())


def hook_the_gradient(model):
    model.lm_head.register_full_backward_hook(lambda *_: None)


def loss_of(function):
    def change(model):
        model.loss_function = lambda logits, labels, **_: function(logits.view(-1, VOCABULARY), labels.view(-1))

    return change


CHANGES = {
    "quantised layer": (quantise_the_layer, "QuantisedLinear"),
    "quantised weight": (quantise_the_weight, "QuantisedTensor"),
    "replaced forward": (replace_the_heads_forward, "head's forward"),
    "backward hook": (hook_the_gradient, "backward hook"),
    "smoothing": (loss_of(nn.CrossEntropyLoss(label_smoothing=0.1)), "smoothing"),
    "class weights": (loss_of(nn.CrossEntropyLoss(torch.ones(VOCABULARY))), "class weights"),
    "ignore_index": (loss_of(nn.CrossEntropyLoss(ignore_index=0)), "ignores the label 0"),
    "other targets": (loss_of(lambda x, y: F.cross_entropy(x, y.flip(0))), "labels"),
    "method": (loss_of(lambda x, y: x.logsumexp(-1).mean()), "logsumexp"),
    "function": (loss_of(lambda x, y: torch.softmax(x, -1).sum()), "softmax"),
    "slice": (loss_of(lambda x, y: F.cross_entropy(x[:-1], y[1:])), "indexing"),
    "offset": (loss_of(lambda x, y: F.cross_entropy(x + 1, y)), "sum"),
    "tensor factor": (loss_of(lambda x, y: F.cross_entropy(x * torch.tensor(2.0), y)), "factor"),
    "two tanh": (loss_of(lambda x, y: F.cross_entropy(x.tanh().tanh(), y)), "second tanh"),
}
each_change = pytest.mark.parametrize(("change", "reason"), CHANGES.values(), ids=CHANGES)


@each_change
def test_patch_refuses_and_leaves_the_model_alone(change, reason):
    model = tiny()
    change(model)
    with pytest.raises(ValueError, match=f"cannot fuse.*{reason}"):
        patch(model)
    assert model(batch()["input_ids"]).logits.shape == (2, 7, VOCABULARY)
    assert "forward" not in vars(model)


@each_change
def test_a_step_refuses_what_came_after_the_patch(change, reason):
    _, patched = pair()
    change(patched)
    with pytest.raises(ValueError, match=f"cannot fuse.*{reason}"):
        patched(**batch())
    with pytest.raises(ValueError, match=f"cannot fuse.*{reason}"):
        patch(patched)


def test_changed_targets_fail_an_assertion_where_raising_would_wait_for_the_device(monkeypatch):
    _, patched = pair()
    CHANGES["other targets"][0](patched)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with pytest.raises(RuntimeError, match=r"cannot fuse.*changed the labels"):
        patched(**batch())


def test_a_changed_softcap_raises_until_the_model_is_patched_again():
    stock, patched = pair("gemma2")
    stock.config.final_logit_softcapping = patched.config.final_logit_softcapping = 2.5
    with pytest.raises(ValueError, match="patch it again"):
        patched(**batch())
    assert patch(patched).softcap == 2.5
    assert_same_step(stock, patched, **batch())


def test_a_hook_on_the_heads_input_takes_effect():
    stock, patched = pair()
    for model in (stock, patched):
        model.lm_head.register_forward_pre_hook(lambda _, args: 2 * args[0])
    assert_same_step(stock, patched, **batch())


def test_a_parametrised_weight_takes_effect():
    stock, patched = pair()
    for model in (stock, patched):
        nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
    assert_same_step(stock, patched, **batch())


def scale_in_place(module, args, logits):
    logits *= 2


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda module, args, logits: 2 * logits, "a hook scales"),
        (lambda module, args, logits: logits.clamp(max=1), "clamp"),
        (scale_in_place, "in place"),
    ],
    ids=["scale", "clamp", "in place"],
)
def test_a_hook_on_the_heads_output_is_refused(hook, reason):
    _, patched = pair()
    patched.lm_head.register_forward_hook(hook)
    with pytest.raises(ValueError, match=f"cannot fuse.*{reason}"):
        patched(**batch())


@pytest.mark.versions
def test_a_model_that_uses_the_logits_after_its_loss_is_refused():
    sizes = {"intermediate_size": 24, "num_key_value_heads": 2, "mamba_n_heads": 2, "mamba_d_state": 4}
    patch(tiny("bamba", **sizes))
    with pytest.raises(ValueError, match="needs the logits for logsumexp"):
        patch(tiny("bamba", **sizes, z_loss_coefficient=0.1))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(ValueError, match="no language-modelling head"):
        patch(transformers.AutoModel.from_config(tiny().config))


@pytest.mark.parametrize("count", [0, 2])
def test_it_takes_exactly_one_model(count):
    with pytest.raises(TypeError, match=f"ModuleList, which holds {count}"):
        patch(nn.ModuleList(tiny() for _ in range(count)))


def test_a_training_step_without_labels_warns_and_gets_real_logits():
    stock, patched = pair()
    tokens = batch()["input_ids"]
    with pytest.warns(UserWarning, match="saves nothing"):
        logits = patched(tokens).logits
    assert torch.equal(logits, stock(tokens).logits)


def test_a_training_step_that_goes_around_the_patch_warns():
    _, patched = pair()
    with pytest.warns(UserWarning, match="saves nothing"):
        type(patched).forward(patched, **batch())


def test_training_in_evaluation_mode_warns():
    _, patched = pair()
    with pytest.warns(UserWarning, match=r"model\.train\(\)"):
        patched.eval()(**batch())
