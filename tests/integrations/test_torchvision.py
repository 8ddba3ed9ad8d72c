import copy
import math
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.ssd import SSD
from torchvision.tv_tensors import BoundingBoxes

import tkernels as tk
from tkernels.integrations.torchvision import patch, unpatch
from tkernels.launcher.execute import executing_with, recording
from tkernels.offline.meter import Meter


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.Tanh())
    layers.out_channels = 8
    return layers


def ssd(kind=SSD, **options):
    torch.manual_seed(0)
    layers = backbone()
    layers.out_channels = [8]
    return kind(layers, DefaultBoxGenerator([[2]], scales=[0.3, 0.5]), (40, 40), 4, **options)


def retinanet(box_loss="l1", **options):
    torch.manual_seed(0)
    anchors = AnchorGenerator(((16,),), ((0.5, 1.0, 2.0),))
    model = detection.RetinaNet(backbone(), 4, min_size=40, max_size=64, anchor_generator=anchors, **options)
    model.head.regression_head._loss_type = box_loss
    return model


def fcos(**options):
    """Its groups need 32 channels."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), nn.Tanh())
    layers.out_channels = 32
    anchors, head = AnchorGenerator(((8,),), ((1.0,),)), FCOSHead(32, 1, 4, num_convs=1)
    # Most distances start above 0, where they have a gradient.
    nn.init.constant_(head.regression_head.bbox_reg.bias, 0.3)
    return detection.FCOS(layers, 4, min_size=40, max_size=64, anchor_generator=anchors, head=head, **options)


def stock(builder, **options):
    torch.manual_seed(0)
    return builder(weights=None, weights_backbone=None, num_classes=4, **options)


each_model = pytest.mark.parametrize("make", [ssd, retinanet, fcos])


def batch(device="cpu"):
    """Images of two sizes, so that the boxes are rescaled. The second has none."""
    generator = torch.Generator().manual_seed(0)
    images = [torch.rand(3, *size, generator=generator).to(device) for size in ((50, 60), (48, 48))]
    boxes = torch.tensor([[5.0, 4, 27, 25], [20, 18, 50, 44], [30, 5, 42, 20]], device=device)
    labels = torch.tensor([1, 3, 2], device=device)
    return images, [{"boxes": boxes, "labels": labels}, {"boxes": boxes[:0], "labels": labels[:0]}]


def training_step(model, device="cpu"):
    losses = model.to(device)(*batch(device))
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    total = losses["classification"] + 2 * losses["bbox_regression"] + 3 * losses.get("bbox_ctrness", 0)
    return losses, torch.autograd.grad(total, leaves)


def assert_trains_alike(actual, expected):
    assert list(actual[0]) == list(expected[0])
    torch.testing.assert_close(actual[0], expected[0], rtol=2e-5, atol=0)
    ours, theirs = (torch.cat([grad.flatten() for grad in grads]) for _, grads in (actual, expected))
    assert 0 <= (ours - theirs).norm() < 2e-5 * theirs.norm()


def kernels_of(model):
    """The names of the kernels that a training forward launches."""
    images, targets = batch()
    with tk.configure(backend="triton", check=False), recording() as launches:
        model(images, targets=targets)
    return [launch.kernel.name for launch in launches]


def telltale(model):
    """A kernel that a patched model launches once in a training forward."""
    return "box_iou_loss" if isinstance(model, detection.FCOS) else "total_losses"


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(ssd, marks=pytest.mark.versions),
        pytest.param(retinanet, marks=pytest.mark.versions),
        pytest.param(lambda: ssd(iou_thresh=0.4, positive_fraction=0.3), id="ssd options"),
        pytest.param(lambda: retinanet(proposal_matcher=Matcher(0.4, 0.2)), id="retinanet options"),
        *(pytest.param(partial(retinanet, kind), id=kind) for kind in ("smooth_l1", "giou", "diou", "ciou")),
        pytest.param(fcos, marks=pytest.mark.versions),
        pytest.param(lambda: fcos(center_sampling_radius=0.7), id="fcos options"),
    ],
)
def test_losses_and_parameter_gradients_equal_the_stock_models(backend, make):
    model = patch(make())
    assert telltale(model) in kernels_of(model)
    assert_trains_alike(training_step(model, backend.device), training_step(make(), backend.device))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builder", "options"),
    [
        (detection.ssdlite320_mobilenet_v3_large, {}),
        (detection.retinanet_resnet50_fpn, {"min_size": 64}),
        (detection.retinanet_resnet50_fpn_v2, {"min_size": 64}),
        (detection.fcos_resnet50_fpn, {"min_size": 64}),
    ],
    ids=["ssdlite", "retinanet", "retinanet v2", "fcos"],
)
def test_torchvisions_own_models(kernels, builder, options):
    model = stock(builder, **options)
    expected, launched = training_step(model, kernels.device), []
    with executing_with(lambda launch: launched.append(launch.kernel.name) or execute(launch)) as execute:
        assert_trains_alike(training_step(patch(model), kernels.device), expected)
    assert telltale(model) in launched


@each_model
def test_a_patch_is_for_one_instance_and_unpatch_leaves_no_trace(make):
    model, other = make(), make()
    assert patch(patch(model)) is model
    assert (kernels_of(model).count(telltale(model)), kernels_of(other)) == (1, [])
    assert unpatch(unpatch(model)) is model
    assert kernels_of(model) == []
    assert vars(model).keys() == vars(other).keys()
    torch.testing.assert_close(training_step(model), training_step(other), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@each_model
def test_a_copy_has_a_patch_of_its_own(make, duplicate):
    model = patch(make())
    twin = duplicate(model)
    model.proposal_matcher = model.center_sampling_radius = None
    assert_trains_alike(training_step(twin), training_step(make()))
    assert kernels_of(twin)
    assert kernels_of(unpatch(twin)) == []
    torch.testing.assert_close(training_step(twin), training_step(make()), rtol=0, atol=0)


@each_model
def test_state_dict_inference_and_the_transform_are_unchanged(make):
    model, other = patch(make(score_thresh=0.0)), make(score_thresh=0.0)
    images, targets = batch()
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.transform(images, targets)[1], other.transform(images, targets)[1])
    expected = other.eval()(images)
    assert len(expected[0]["boxes"]) > 0
    torch.testing.assert_close(model.eval()(images, targets), expected, rtol=0, atol=0)


def test_ssds_own_matching_loop_is_skipped(monkeypatch):
    model = patch(ssd())
    monkeypatch.delattr("torchvision.ops.boxes.box_iou")
    assert model(*batch())["classification"] > 0
    assert "match_anchors" in kernels_of(model)


@pytest.mark.versions
@each_model
def test_a_step_never_waits_for_the_device(kernels, make):
    model, arguments = patch(make()).to(kernels.device), batch(kernels.device)
    with Meter() as transform:
        model.transform(*arguments)
    with Meter() as meter:
        model(*arguments)
    assert meter.kernel_launches > 0
    # The meter takes every boolean index for a sync. FCOS's own matching fills through one, for the image with boxes.
    assert meter.syncs == transform.syncs + (make is fcos)


FAULTS = {
    "no width": ("boxes", (1, 2), 20),
    "inverted": ("boxes", (1, 3), 2),
    "NaN": ("boxes", (1, 0), math.nan),
    "infinite": ("boxes", (1, 2), math.inf),
    "negative label": ("labels", 1, -1),
    "large label": ("labels", 1, 4),
}


@pytest.mark.parametrize("fault", FAULTS)
@each_model
def test_a_bad_box_or_label_stops_a_step_with_checks_off(make, fault):
    key, position, value = FAULTS[fault]
    images, targets = batch()
    targets[0][key][position] = value
    with tk.configure(check=False), pytest.raises(RuntimeError, match=f"^tkernels: .*{key}"):
        patch(make())(images, targets)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(ssd, marks=pytest.mark.slow),
        *(pytest.param(make, marks=pytest.mark.exhaustive) for make in (partial(retinanet, "giou"), retinanet, fcos)),
    ],
)
def test_it_stops_a_compiled_step_too(make):
    torch.compiler.reset()
    compiled = torch.compile(patch(make()), backend="aot_eager")
    images, targets = batch()
    with tk.configure(check=False):
        torch.testing.assert_close(compiled(images, targets), make()(images, targets))
        targets[0]["labels"][1] = 4
        with pytest.raises(RuntimeError, match=r"tkernels: .*labels"):
            compiled(images, targets)


@each_model
def test_a_uint64_label_does_not_wrap_into_a_good_one(make):
    model, (images, targets) = patch(make()), batch()
    expected = make()(images, targets)
    for target in targets:
        target["labels"] = target["labels"].to(torch.uint64)
    torch.testing.assert_close(model(images, targets), expected)
    for label in (2**64 - 1, 2**63 + 1, 2**32 + 1):
        targets[0]["labels"] = torch.tensor([1, label, 2], dtype=torch.uint64)
        with tk.configure(check=False), pytest.raises(RuntimeError, match=r"^tkernels: .*labels"):
            model(images, targets)


@pytest.mark.parametrize("make", [partial(retinanet, "giou"), fcos], ids=["giou", "fcos"])
def test_a_batch_without_boxes(backend, make):
    images, targets = batch(backend.device)
    actual, expected = (model.to(backend.device)(images[1:], targets[1:]) for model in (patch(make()), make()))
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=0)


def test_fcos_reads_no_box_or_centreness_of_the_background(backend):
    anchors = backend.tensor([[0.0, 0, 8, 8], [8, 8, 16, 16], [40, 40, 48, 48]])
    targets, results = batch(backend.device)[1][:1], []
    for model in (patch(fcos()), fcos()):
        sizes = {"cls_logits": 4, "bbox_regression": 4, "bbox_ctrness": 1}
        outputs = {name: anchors.new_full((1, 3, size), 0.4) for name, size in sizes.items()}
        outputs["bbox_regression"][0, 0] = outputs["bbox_ctrness"][0, 0] = math.nan
        leaves = [output.requires_grad_() for output in outputs.values()]
        losses = model.compute_loss(targets, outputs, anchors=[anchors], num_anchors_per_level=[3])
        results.append((losses, torch.autograd.grad(sum(losses.values()), leaves)))
    assert results[1][0]["bbox_ctrness"] > 0
    assert_trains_alike(*results)


@pytest.mark.parametrize("shape", [(1,), (1, 1), ()], ids=str)
@each_model
def test_an_image_without_boxes_may_have_a_placeholder_label(make, shape):
    images, targets = batch()
    expected = make()(images, targets)
    targets[1]["labels"] = torch.full(shape, -1)
    torch.testing.assert_close(patch(make())(images, targets), expected)


@each_model
def test_boxes_that_declare_a_format_must_be_corners(make):
    model, (images, targets) = patch(make()), batch()
    expected = model(images, targets)
    targets[0]["boxes"] = BoundingBoxes(targets[0]["boxes"], format="XYXY", canvas_size=(50, 60))
    torch.testing.assert_close(model(images, targets), expected)
    targets[0]["boxes"] = BoundingBoxes(targets[0]["boxes"], format="XYWH", canvas_size=(50, 60))
    with pytest.raises(ValueError, match=r"targets\[0\]\['boxes'\] must have the format XYXY; got XYWH"):
        model(images, targets=targets)


def test_a_retinanet_with_its_own_forward_still_sees_its_targets():
    class Counting(detection.RetinaNet):
        def forward(self, images, targets):
            return {**super().forward(images, targets), "images": len(self.transform(images, targets)[1])}

    model = retinanet()
    model.__class__ = Counting
    assert patch(model)(*batch())["images"] == 2
    assert "total_losses" in kernels_of(model)


def test_matches_that_a_caller_brings_are_used():
    model = patch(ssd())
    torch.testing.assert_close(model.forward(*batch()), ssd()(*batch()))
    outputs = {"cls_logits": torch.zeros(1, 2, 4), "bbox_regression": torch.zeros(1, 2, 4)}
    targets = batch()[1][:1]
    arguments = targets, outputs, [targets[0]["boxes"][:2]], [torch.tensor([2, -1])]
    torch.testing.assert_close(*(m.compute_loss(*arguments)["bbox_regression"] for m in (model, ssd())))


def test_settings_changed_after_the_patch_are_followed_or_refused():
    model, other = patch(ssd()), ssd()
    for each in (model, other):
        each.box_coder, each.neg_to_pos_ratio = BoxCoder((1.0, 2.0, 3.0, 4.0)), 1.5
    assert_trains_alike(training_step(model), training_step(other))
    model.proposal_matcher = Matcher(0.5, 0.3)
    with pytest.raises(ValueError, match=r"low_threshold must equal high_threshold, 0\.5, in an SSD; got 0\.3"):
        training_step(model)


@each_model
def test_autocast(make):
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = patch(make())(*batch()), make()(*batch())
    # The stock model encodes its boxes, and RetinaNet sums its losses, in bfloat16.
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0, check_dtype=False)
    assert {loss.dtype for loss in actual.values()} == {torch.float32}


def test_other_models_are_refused_by_name():
    model = detection.FasterRCNN(backbone(), 4)
    with pytest.raises(TypeError, match="SSD, SSDLite, RetinaNet or FCOS; got FasterRCNN"):
        patch(model)


@pytest.mark.parametrize(
    ("make", "path", "value", "message"),
    [
        (retinanet, "head.regression_head._loss_type", "iou", "^the box loss of [a-z._]* must be one of .*; got 'iou'"),
        (
            partial(retinanet, "giou"),
            "head.regression_head.box_coder",
            BoxCoder((1,) * 4, 2.0),
            "clip must .*; got 2.0",
        ),
        (fcos, "head.compute_loss", print, "model.head.compute_loss must be FCOSHead's own"),
        (fcos, "compute_loss", print, "model.compute_loss must be FCOS's own"),
        (retinanet, "head.classification_head.compute_loss", print, "classification_head.compute_loss must be"),
        (retinanet, "proposal_matcher", type("Atss", (Matcher,), {})(0.5, 0.4), "proposal_matcher .*; got Atss"),
        (ssd, "box_coder", type("Corners", (BoxCoder,), {})((1,) * 4), "box_coder .*; got Corners"),
        (ssd, "compute_loss", print, "model.compute_loss must be SSD's own"),
        (ssd, "forward", print, "model.forward must be SSD's own"),
    ],
)
def test_what_tkernels_lacks_is_refused_by_name(make, path, value, message):
    model = make()
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert vars(model).get("compute_loss") in (None, print)


def test_a_patched_ssd_trains_under_accelerates_mixed_precision(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(patch(ssd()))
        assert "match_anchors" in kernels_of(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_transform_and_its_hooks_that_come_after_the_patch_take_effect():
    def relabel(transform, args, output):
        for target in output[1]:
            target["labels"] = 4 - target["labels"]

    models = patch(ssd()), ssd()
    for model in models:
        model.transform = ssd().transform
        model.transform.register_forward_hook(relabel)
    assert_trains_alike(*map(training_step, models))
    assert "match_anchors" in kernels_of(models[0])


@each_model
def test_a_patched_model_is_freed_without_the_garbage_collector(make):
    model = weakref.ref(patch(make()))
    assert model() is None
