"""`tk.patch` finds the integration for a model. Trainers are tested with their libraries."""

import pytest
import torch
from torch import nn

import tkernels as tk
from tests.integrations.test_torchvision import ssd
from tests.integrations.transformers.support import assert_same_step, batch, tiny


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["alone", "wrapped"])
def test_a_language_model(wrap):
    stock, model = tiny(), tiny()
    thing = wrap(model)
    assert tk.patch(thing, memory_budget=2048) is thing
    assert_same_step(stock, model, **batch())
    assert tk.unpatch(thing) is thing
    assert torch.equal(model(**batch()).logits, stock(**batch()).logits)


def test_a_detector_which_takes_no_options():
    model = ssd()
    with pytest.raises(TypeError, match="memory_budget"):
        tk.patch(model, memory_budget=2048)
    assert "compute_loss" not in vars(model)
    assert tk.patch(model) is model
    assert "compute_loss" in vars(model)
    assert tk.unpatch(model) is model
    assert "compute_loss" not in vars(model)


@pytest.mark.parametrize("function", [tk.patch, tk.unpatch])
@pytest.mark.parametrize("thing", [nn.Linear(2, 2), "gpt2", None])
def test_anything_else_is_refused_by_name(function, thing):
    with pytest.raises(TypeError, match=f"got {type(thing).__name__}.*LMHead"):
        function(thing)
