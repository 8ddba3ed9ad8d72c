"""Modules and patched models that an earlier release pickled load, give its results, and get today's checks."""

import copy
import pickle

import pytest
import torch

import tkernels as tk
from tests.stored import pickles
from tests.support import ROOT
from tkernels.integrations import torchvision, transformers
from tkernels.offline.meter import Meter

pytestmark = pytest.mark.versions

RELEASES = 1, 2
each_release = pytest.mark.parametrize("release", RELEASES)
each_detector = pytest.mark.parametrize("name", ["ssd", "retinanet"])


def folder(release):
    return ROOT / "tests" / "stored" / f"pickles-{release}"


def load(release, name):
    return torch.load(folder(release) / f"{name}.pt", weights_only=False)


def assert_as_stored(release, name, actual):
    torch.testing.assert_close(actual, load(release, "results")[name], rtol=1e-5, atol=0)


@pytest.mark.parametrize(("release", "name"), [(x, name) for x in RELEASES for name in load(x, "losses")])
def test_a_loss_gives_its_stored_result(release, name):
    loss = load(release, "losses")[name]
    assert_as_stored(release, name, loss(*pickles.loss_arguments(name)))
    assert repr(loss) == repr(pickles.losses()[name])


def test_teachers_and_other_records():
    stored, fresh = load(2, "records"), pickles.records()
    assert [type(record) for record in stored.values()] == [type(record) for record in fresh.values()]
    torch.testing.assert_close(stored, fresh)


@each_release
@each_detector
def test_a_patched_detector(release, name):
    model = load(release, name)
    assert_as_stored(release, name, model(*pickles.detector_arguments()))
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
    assert_as_stored(release, name, torchvision.unpatch(model)(*pickles.detector_arguments()))
    assert not model._forward_pre_hooks


@each_release
def test_a_patched_language_model(release):
    with (folder(release) / "granite-patch.pickle").open("rb") as file:
        model = pickles.load_patch(pickles.language_model(), file)
    output = model(**pickles.language_arguments())
    assert output.logits is None
    assert_as_stored(release, "granite", output.loss)
    with tk.configure(check=False), pytest.raises(RuntimeError, match=r"tkernels: .*label"):
        model(**pickles.language_arguments(label=-1))
    transformers.unpatch(model)
    assert model(**pickles.language_arguments()).logits is not None


def test_the_hook_that_the_last_release_put_on_a_backbone_still_tells_of_trl_and_comes_off():
    """The samples lack it, as they hold only the attributes that the patch adds."""
    with (folder(2) / "granite-patch.pickle").open("rb") as file:
        model = pickles.load_patch(pickles.language_model(), file)
    hook = pickle.loads(b"ctkernels.integrations.transformers.trl_notice\nnotice_trl\n.")
    model.model._forward_pre_hooks["tkernels"] = hook
    model = copy.deepcopy(model)
    assert_as_stored(2, "granite", model(**pickles.language_arguments()).loss)
    exec("def run(backbone, tokens): backbone(tokens)", trl := {"__name__": "trl.trainer.utils"})
    with pytest.warns(UserWarning, match="this TRL trainer"):
        trl["run"](model.model, pickles.language_arguments()["input_ids"])
    transformers.unpatch(model)
    assert not model.model._forward_pre_hooks
