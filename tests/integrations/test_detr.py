"""Patched detectors of transformers against stock copies: every key of `loss_dict`, and every gradient."""

import contextlib
import copy
import inspect
import os
import pickle

import pytest
import torch
import transformers as tf
from accelerate import PartialState
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_rt_detr import RTDetrForObjectDetectionLoss

import tkernels as tk
from tests.ops.detr.scenes import generate
from tests.ranks import on_two_ranks
from tkernels.integrations import detr
from tkernels.integrations import transformers as integration

QUERIES, CLASSES = 6, 4
STAGES = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "num_queries": QUERIES,
    "num_labels": CLASSES,
}


def model_of(name, **options):
    torch.manual_seed(0)
    if name in ("RTDetr", "RTDetrV2", "DFine"):
        own = {
            "backbone_config": tf.RTDetrResNetConfig(**STAGES, out_indices=[2, 3, 4]),
            "encoder_in_channels": [8] * 3,
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
            "num_denoising": 16,
        }
    elif name == "Yolos":
        own = {"hidden_size": 12, "num_hidden_layers": 1, "image_size": [64, 64], "num_detection_tokens": QUERIES}
    else:
        own = {"backbone_config": tf.ResNetConfig(**STAGES, out_indices=[4]), "auxiliary_loss": True}
        own |= {"num_feature_levels": 1} if name == "DeformableDetr" else {}
    config = getattr(tf, f"{name}Config")(**SMALL | own | options)
    return getattr(tf, f"{name}ForObjectDetection")(config).train()


def has_the_denoising_bug():
    """By its source, so as not to ask the patch."""
    return "48528" not in inspect.getsource(RTDetrForObjectDetectionLoss)


def train_step(model, counts):
    labels = generate(counts, classes=CLASSES + 1, dtype=torch.float32, device=model.device).targets
    torch.manual_seed(1)
    output = model(torch.rand(len(counts), 3, 64, 64, device=model.device), labels=labels)
    output.loss.backward()
    return output, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_step(stock, patched, counts):
    (theirs, their_grads), (ours, our_grads) = train_step(stock, counts), train_step(patched, counts)
    assert [(key, term.requires_grad) for key, term in ours.loss_dict.items()] == [
        (key, term.requires_grad) for key, term in theirs.loss_dict.items()
    ]
    torch.testing.assert_close((ours.loss, ours.loss_dict), (theirs.loss, theirs.loss_dict), rtol=2e-6, atol=1e-7)
    torch.testing.assert_close(ours.auxiliary_outputs, theirs.auxiliary_outputs, rtol=0, atol=0)
    # Some gradients, such as that of a bias before a softmax, are all rounding error.
    largest = max(float(grad.abs().max()) for grad in their_grads.values() if grad is not None)
    torch.testing.assert_close(our_grads, their_grads, rtol=1e-4, atol=2e-6 * largest)


def case(name, counts=(2, 0), marks=pytest.mark.exhaustive, **options):
    return pytest.param(name, counts, options, marks=marks, id=f"{name} {counts} {options}")


IN_CI = [pytest.mark.slow, pytest.mark.versions]


@pytest.mark.parametrize(
    ("name", "counts", "options"),
    [
        case("Detr", marks=IN_CI, eos_coefficient=0.25, class_cost=3),
        case("DeformableDetr", marks=IN_CI, focal_alpha=0.4, giou_loss_coefficient=3),
        case("RTDetr", (3, 0, 1), marks=IN_CI, focal_loss_alpha=0.6, matcher_gamma=1.5, weight_loss_vfl=1.5),
        case("RTDetr", (1,), marks=IN_CI, num_denoising=0, use_focal_loss=False),
        case("Detr", (QUERIES + 3,), auxiliary_loss=False),
        case("Detr", (0, 0)),
        case("TableTransformer"),
        case("Yolos"),
        case("DeformableDetr", focal_alpha=-1.0, auxiliary_loss=False),
        case("DeformableDetr", two_stage=True, with_box_refine=True, two_stage_num_proposals=4),
        case("ConditionalDetr"),
        case("DabDetr", hidden_size=32),
        case("RTDetr", (0, 0)),
        case("RTDetr", (QUERIES + 12, 2)),
        case("RTDetr", auxiliary_loss=False),
        case("RTDetr", decoder_layers=1),
        case("RTDetrV2"),
    ],
)
def test_a_patched_model_has_the_stock_losses_and_gradients(backend, name, counts, options):
    stock = model_of(name, **options).to(backend.device)
    if getattr(stock.config, "num_denoising", 0) and has_the_denoising_bug():
        with pytest.raises(ValueError, match=r"also matches the denoising queries.*Upgrade transformers"):
            tk.patch(stock)
        return
    patched = tk.patch(copy.deepcopy(stock))
    assert patched.loss_function is not stock.loss_function
    assert_same_step(stock, patched, counts)


@pytest.mark.slow
def test_evaluation_has_the_stock_loss_too():
    stock = model_of("RTDetr", num_denoising=0).eval()
    assert_same_step(stock, tk.patch(copy.deepcopy(stock)), (2, 1))


@pytest.mark.parametrize("name", ["Yolos", pytest.param("RTDetr", marks=pytest.mark.slow)])
def test_a_term_of_loss_dict_may_be_weighted_in_place(backend, name):
    stock = model_of(name, num_denoising=0, decoder_layers=1).to(backend.device)
    patched = tk.patch(copy.deepcopy(stock))

    def reweight(model, inputs, output):
        output.loss_dict["loss_bbox"] *= 3
        output.loss = sum(output.loss_dict.values())

    for model in (stock, patched):
        model.register_forward_hook(reweight)
    assert_same_step(stock, patched, (2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["RTDetr", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("Detr", "DeformableDetr"))]
)
def test_under_autocast_the_loss_is_the_stock_one_of_widened_predictions(backend, name):
    model = model_of(name).to(backend.device)
    stock, patched = model.loss_function, tk.patch(model).loss_function

    def both(*args, **kwargs):
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
        with torch.autocast(backend.device, enabled=False):
            theirs = stock(*wide_args, **wide_kwargs)
        ours = patched(*args, **kwargs)
        assert args[0].dtype == torch.bfloat16
        torch.testing.assert_close(ours[:2], theirs[:2], rtol=2e-6, atol=1e-7)
        return ours

    def widened(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor

    model.loss_function = both
    with torch.autocast(backend.device, torch.bfloat16):
        train_step(model, (3, 0, 1))


@pytest.mark.slow
@pytest.mark.versions
def test_the_denoising_bug_is_judged_whatever_the_weights_and_the_default_device_are():
    model = model_of("RTDetr", weight_loss_vfl=0.0)
    refused = pytest.raises(ValueError, match="also matches the denoising queries")
    with torch.device("meta"), refused if has_the_denoising_bug() else contextlib.nullcontext():
        assert tk.patch(model).loss_function is detr.rt_detr_loss


@pytest.fixture(scope="module")
def yolos():
    return model_of("Yolos")


def test_a_patch_changes_one_instance_survives_a_pickle_and_comes_off(yolos):
    model, stock = copy.deepcopy(yolos), yolos.loss_function
    assert tk.patch(tk.patch(torch.nn.Sequential(model)))[0].loss_function is detr.detr_loss
    assert yolos.loss_function is stock
    assert pickle.loads(pickle.dumps(model)).loss_function is detr.detr_loss
    assert list(model.state_dict()) == list(yolos.state_dict())
    assert tk.unpatch(model).loss_function is stock


def test_an_image_without_boxes_may_have_them_in_the_shape_0(yolos):
    labels = [{"boxes": torch.tensor([]), "class_labels": torch.tensor([], dtype=torch.long)}]
    output = tk.patch(copy.deepcopy(yolos))(torch.rand(1, 3, 64, 64), labels=labels)
    assert output.loss_dict["loss_bbox"] == 0


@pytest.mark.slow
def test_a_trainer_takes_the_stock_steps(yolos, tmp_path):
    targets = generate([1, 3], classes=CLASSES + 1, dtype=torch.float32).targets
    samples = [{"pixel_values": torch.rand(3, 64, 64), "labels": target} for target in targets]

    def collate(batch):
        return {"pixel_values": torch.stack([x["pixel_values"] for x in batch]), "labels": [x["labels"] for x in batch]}

    arguments = tf.TrainingArguments(tmp_path, max_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True)
    stock, patched = (tf.Trainer(copy.deepcopy(yolos), arguments, collate, samples, samples) for _ in range(2))
    assert tk.patch(patched).model.loss_function is detr.detr_loss
    assert patched.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert patched.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.exhaustive
def test_the_patched_loss_compiles_as_one_graph(backend):
    stock = model_of("Detr").to(backend.device)
    patched = tk.patch(copy.deepcopy(stock))
    patched.loss_function = torch.compile(patched.loss_function, backend="aot_eager", fullgraph=True)
    for counts in ((2, 3), (4, 2)):
        assert_same_step(stock, patched, counts)


def test_a_language_models_options_are_refused(yolos):
    with pytest.raises(TypeError, match="YolosForObjectDetection takes no options; got z_loss"):
        integration.patch(yolos, z_loss=0.1)


def test_a_loss_of_the_users_own_is_refused_by_name(yolos):
    model = copy.deepcopy(yolos)
    model.loss_function = train_step
    with pytest.raises(ValueError, match="loss of YolosForObjectDetection: it is train_step, and not one of"):
        tk.patch(model)
    assert tk.unpatch(model).loss_function is train_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("DFineForObjectDetection", "it is DFineForObjectDetectionLoss"),
        ("DetrForSegmentation", "it is ForSegmentationLoss"),
        ("OwlViTForObjectDetection", "its forward does not call"),
        ("Mask2FormerForUniversalSegmentation", "its forward does not call"),
        ("SegformerForSemanticSegmentation", ""),
    ],
)
def test_other_detectors_are_refused_by_name(name, reason):
    kind = getattr(tf, name)
    options = {"backbone_config": tf.ResNetConfig(out_indices=[1, 2, 3, 4])} if name == "DetrForSegmentation" else {}
    with torch.device("meta"):
        model = kind(kind.config_class(**options))
    with pytest.raises(ValueError, match=f"^tkernels cannot replace the loss of {name}: {reason}"):
        integration.patch(model)


def test_a_language_model_is_no_detector_whatever_its_name():
    class GPT2ForSegmentation(tf.GPT2LMHeadModel):
        pass

    assert not detr.is_detector(GPT2ForSegmentation(tf.GPT2Config(n_embd=4, n_head=1, n_layer=0)))


def step_under_accelerate(rank, device):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    assert PartialState(cpu=device.type == "cpu").num_processes == 2
    stock = model_of("Detr").to(device)
    assert_same_step(stock, tk.patch(copy.deepcopy(stock)), [(1, 2), (5, 6)][rank])


@pytest.mark.exhaustive
def test_ranks_share_their_count_of_boxes_as_in_transformers():
    on_two_ranks(step_under_accelerate)
