"""A patched model under a mock of the hooks that DeepSpeed's ZeRO-3 puts on a module."""

import pytest
import torch

from tests.integrations.transformers.support import assert_same_step, batch, pair
from tkernels.integrations.transformers import patch


def wrap_tensors(wrap, value):
    """ZeRO-3 passes over whatever is not a tensor or one of these containers."""
    if isinstance(value, (tuple, list)):
        return type(value)(wrap_tensors(wrap, item) for item in value)
    if isinstance(value, dict):
        for key in value.keys():  # noqa: SIM118
            value[key] = wrap_tensors(wrap, value[key])
    return wrap(value) if torch.is_tensor(value) else value


def partition(head):
    """The parameters are empty, except in the forward and from when a gradient reaches one of its outputs."""
    whole = {parameter: parameter.data for parameter in head.parameters()}

    def gather(*_):
        for parameter, data in whole.items():
            parameter.data = data

    def release(*_):
        for parameter in whole:
            parameter.data = torch.empty(0)

    class GatherForBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output):
            return output.detach()

        @staticmethod
        def backward(ctx, grad):
            gather()
            return grad

    for index, parameter in enumerate(whole):
        parameter.ds_id = index
    release()
    head.register_forward_pre_hook(gather)
    head.register_forward_hook(release)
    head.register_forward_hook(lambda _, args, output: wrap_tensors(GatherForBackward.apply, output))


@pytest.mark.parametrize("name", ["phi", "granite", "mixtral"])
def test_the_heads_weight_is_gathered_for_the_backward(name):
    stock, patched = pair(name)
    partition(patched.lm_head)
    assert_same_step(stock, patched, **batch())


@pytest.mark.versions
def test_the_module_that_adds_a_later_bias_gathers_for_the_backward_too():
    stock, patched = pair("untied esm")
    partition(patched.lm_head)
    patched.lm_head.bias.ds_shape = stock.lm_head.bias.shape
    patch(patched)
    assert_same_step(stock, patched, **batch())


def test_a_hook_that_indexes_the_logits_is_still_refused():
    _, patched = pair()
    patched.lm_head.register_forward_hook(lambda _, args, logits: logits[:, 1:])
    partition(patched.lm_head)
    with pytest.raises(ValueError, match="needs the logits for indexing"):
        patched(**batch())
