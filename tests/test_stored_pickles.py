"""Modules and patched models that an earlier release pickled load, give its results, and get today's checks."""

import pytest
import torch

import tkernels as tk
from tests.stored import pickles
from tests.support import ROOT
from tkernels.integrations import torchvision, transformers
from tkernels.offline.meter import Meter

pytestmark = pytest.mark.versions

FOLDER = ROOT / "tests" / "stored" / "pickles-1"
each_detector = pytest.mark.parametrize("name", ["ssd", "retinanet"])


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_as_stored(name, actual):
    torch.testing.assert_close(actual, load("results")[name], rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", load("losses"))
def test_a_loss_gives_its_stored_result(name):
    loss = load("losses")[name]
    assert_as_stored(name, loss(*pickles.loss_arguments(name)))
    assert repr(loss) == repr(pickles.losses()[name])


@each_detector
def test_a_patched_detector(name):
    model = load(name)
    assert_as_stored(name, model(*pickles.detector_arguments()))
    with tk.configure(check=False):
        with pytest.raises(RuntimeError, match=r"tkernels: .*label"):
            model(*pickles.detector_arguments(label=3))
        with pytest.raises(RuntimeError, match="boxes of targets"):
            model(*pickles.detector_arguments(box=(5.0, 4.0, 5.0, 20.0)))
        with Meter() as meter:
            model(*pickles.detector_arguments())
    with Meter() as transform:
        model.transform(*pickles.detector_arguments())
    assert meter.syncs == transform.syncs
    assert_as_stored(name, torchvision.unpatch(model)(*pickles.detector_arguments()))
    assert not model._forward_pre_hooks


def test_a_patched_language_model():
    with (FOLDER / "granite-patch.pickle").open("rb") as file:
        model = pickles.load_patch(pickles.language_model(), file)
    output = model(**pickles.language_arguments())
    assert output.logits is None
    assert_as_stored("granite", output.loss)
    with tk.configure(check=False), pytest.raises(RuntimeError, match=r"tkernels: .*label"):
        model(**pickles.language_arguments(label=-1))
    transformers.unpatch(model)
    assert model(**pickles.language_arguments()).logits is not None
