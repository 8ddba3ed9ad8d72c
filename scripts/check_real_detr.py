"""Take a pretrained DETR's outputs through the compiled matcher and loss, and compare with SciPy and transformers.

The images are scikit-learn's two photographs. Their true boxes are the model's likeliest detections, moved a little,
so several queries compete for each. With a GPU the kernels run on it. Without one, their PTX runs in the emulator, with
each approximate instruction at its worst. If the model cannot be fetched, the example's small detector stands in.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_sample_images
from tabulate import tabulate
from torch import Tensor, nn
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import tkernels as tk
from examples import train_detr
from tests.emulator.adapter import emulating
from tkernels.catalog import detr_eager

MODEL = "facebook/detr-resnet-50"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The second image has more boxes than the model has queries.
BOXES = (12, 130)
# float32 costs of about 10 are rounded by 1e-6, so a matching that is cheaper by less cannot be told apart.
COST_LIMIT = 1e-5
LOSS_LIMIT = 2e-6


class Outputs(NamedTuple):
    """Of all decoder layers."""

    model: nn.Module
    logits: Tensor
    pred_boxes: Tensor
    class_cost: str


class Row(NamedTuple):
    title: str
    ours: float
    theirs: float
    error: float
    limit: float


def backbone_names() -> Iterator[tuple[str, str]]:
    """timm's name of each layer of a ResNet-50, and transformers'. With them, the checkpoint needs no timm."""
    yield "conv1", "embedder.embedder.convolution"
    yield "bn1", "embedder.embedder.normalization"
    for stage, block in itertools.product(range(4), range(6)):
        old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
        for index, (kind, role) in enumerate((("conv", "convolution"), ("bn", "normalization"))):
            yield f"{old}.downsample.{index}", f"{new}.shortcut.{role}"
            yield from ((f"{old}.{kind}{layer + 1}", f"{new}.layer.{layer}.{role}") for layer in range(3))


def pretrained_detr() -> nn.Module:
    prefix = "model.backbone.conv_encoder.model."
    names = dict(backbone_names())
    weights = {}
    for name, weight in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        layer, _, field = name.removeprefix(prefix).rpartition(".")
        if field != "num_batches_tracked":
            weights[f"{prefix}{names[layer]}.{field}" if name.startswith(prefix) else name] = weight
    config = DetrConfig(backbone_config=ResNetConfig(), auxiliary_loss=True)
    config.num_labels = 91
    loaded: Any = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    model: nn.Module = loaded[0]
    report = loaded[1]
    if report["missing_keys"]:
        raise RuntimeError(f"{MODEL} has no weights for {sorted(report['missing_keys'])}")
    return model


def photographs() -> Tensor:
    pixels = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return pixels.sub(mean).div(deviation)


@torch.no_grad()
def real_outputs() -> Outputs:
    torch.manual_seed(0)
    try:
        model = pretrained_detr()
        images = photographs()
        class_cost = "softmax"
        print(f"Outputs of {MODEL} on two photographs.")
    except (HfHubHTTPError, LocalEntryNotFoundError):
        model = train_detr.make_model()
        images, _ = train_detr.make_batch("cpu")
        class_cost = "focal"
        print(f"{MODEL} could not be fetched. These are the outputs of the untrained model of examples/train_detr.py.")
    # Only with labels does the model give the earlier layers' predictions.
    nothing = {"boxes": torch.empty(0, 4, device=DEVICE), "class_labels": torch.empty(0, device=DEVICE).long()}
    output = model.to(DEVICE).eval()(images.to(DEVICE), labels=[nothing] * len(images))
    layers = [*output.auxiliary_outputs, output]
    logits, pred_boxes = (torch.stack([layer[key] for layer in layers]) for key in ("logits", "pred_boxes"))
    return Outputs(model, logits, pred_boxes, class_cost)


def targets_from(outputs: Outputs) -> list[dict[str, Tensor]]:
    scores, labels = outputs.logits[-1].softmax(-1)[..., :-1].max(-1)
    targets = []
    for image, count in enumerate(BOXES):
        order = scores[image].argsort(descending=True)
        query = order[torch.arange(count, device=DEVICE) % len(order)]
        boxes = outputs.pred_boxes[-1, image, query]
        boxes = boxes + 0.1 * boxes[:, 2:].repeat(1, 2) * (2 * torch.rand_like(boxes) - 1)
        targets.append({"boxes": boxes, "class_labels": labels[image, query]})
    return targets


def judge_matches(outputs: Outputs, targets: list[dict[str, Tensor]]) -> Iterator[Row]:
    """The last layer's. The losses would show a wrong match in the others."""
    logits, pred_boxes = outputs.logits[-1], outputs.pred_boxes[-1]
    boxes, labels = ([target[key] for target in targets] for key in ("boxes", "class_labels"))
    truth = tk.GroundTruth.from_lists(boxes, labels, box_format="cxcywh")
    matches = tk.match_queries(logits, pred_boxes, truth, class_cost=outputs.class_cost).cpu()
    for image, (first, end) in enumerate(itertools.pairwise(truth.offsets.tolist())):
        own = truth.boxes[first:end], truth.labels[first:end], truth.offsets[image : image + 2]
        predictions = logits[image, None].double(), pred_boxes[image, None].double()
        cost = detr_eager.costs(*predictions, *own, class_cost=outputs.class_cost)[0].cpu()
        query = (matches[image] >= 0).nonzero()[:, 0]
        box = matches[image, query]
        ours, scipys = float(cost[box, query].sum()), float(cost[linear_sum_assignment(cost)].sum())
        is_complete = len(set(box.tolist())) == len(box) == min(cost.shape)
        title = f"total cost of {len(cost)} boxes and {cost.shape[1]} queries"
        yield Row(title, ours, scipys, abs(ours - scipys) if is_complete else float("inf"), COST_LIMIT)


def loss_and_gradients(outputs: Outputs, targets: list[dict[str, Tensor]], layers: int) -> list[Tensor]:
    leaves = [tensor[-layers:].detach().requires_grad_() for tensor in (outputs.logits, outputs.pred_boxes)]
    model: Any = outputs.model
    loss, _, _ = model.loss_function(leaves[0][-1], targets, DEVICE, leaves[1][-1], model.config, *leaves)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


def main() -> int:
    outputs = real_outputs()
    targets = targets_from(outputs)
    # The emulator takes seconds over a crowded image in each layer.
    layers = len(outputs.logits) if DEVICE == "cuda" else 2
    stock = loss_and_gradients(outputs, targets, layers)
    tk.patch(outputs.model)
    with tk.configure(backend="triton", check=False) if DEVICE == "cuda" else emulating("mixed"):
        rows = list(judge_matches(outputs, targets))
        patched = loss_and_gradients(outputs, targets, layers)
    titles = f"loss of {layers} layers", "gradient of the logits", "gradient of the boxes"
    for title, ours, theirs in zip(titles, patched, stock, strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        rows.append(Row(title, float(ours.norm()), float(theirs.norm()), error, LOSS_LIMIT))

    print(f"Ran on {torch.cuda.get_device_name()}." if DEVICE == "cuda" else "Ran in the emulator: there is no GPU.")
    verdicts = ["ok" if row.error <= row.limit else "FAILED" for row in rows]
    table = [[*row, verdict] for row, verdict in zip(rows, verdicts, strict=True)]
    headers = ["result", "ours", "SciPy or transformers", "error", "limit", ""]
    print(tabulate(table, headers, floatfmt=["", ".6f", ".6f", ".1e", ".1e"]))
    return "FAILED" in verdicts


if __name__ == "__main__":
    sys.exit(main())
