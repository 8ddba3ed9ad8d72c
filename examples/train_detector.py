"""Train a small torchvision SSD on coloured rectangles through the Triton kernels, and draw its matched anchors.

The model is stock, and one call to `patch` changes its matching and its loss. An unpatched copy takes the same
steps beside it, so the two columns of losses check each other.
"""

import argparse
import copy
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD

import tkernels as tk
from tkernels.integrations.torchvision import patch

SIDE = 64
STEPS = 8
# Class 0 is the background. The others are the red, green and blue channels.
BOXES = [[[4, 6, 30, 26], [34, 28, 56, 60]], [[10, 30, 52, 56], [40, 6, 52, 18]]]
LABELS = [[1, 3], [2, 1]]

Target = dict[str, Tensor]


def make_batch(device: str) -> tuple[list[Tensor], list[Target]]:
    images, targets = [], []
    for boxes, labels in zip(BOXES, LABELS, strict=True):
        image = 0.25 * torch.rand(3, SIDE, SIDE)
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            image[label - 1, y1:y2, x1:x2] += 0.5
        images.append(image.to(device))
        target = {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}
        targets.append({key: value.to(device) for key, value in target.items()})
    return images, targets


def make_model() -> SSD:
    backbone = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Conv2d(16, 16, 5, 2, padding=2), nn.ReLU())
    return SSD(backbone, DefaultBoxGenerator([[2]], scales=[0.35, 0.6]), (SIDE, SIDE), num_classes=4)


def train_step(model: SSD, optimizer: torch.optim.Optimizer, images: list[Tensor], targets: list[Target]) -> float:
    losses = model(images, targets)
    loss: Tensor = losses["classification"] + losses["bbox_regression"]
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def outline(axes: Axes, boxes: Tensor, color: str, width: float) -> None:
    for x1, y1, x2, y2 in boxes.tolist():
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linewidth=width))


def draw_matches(model: SSD, images: list[Tensor], targets: list[Target], path: Path) -> None:
    batch, _ = model.transform(images)
    anchors = model.anchor_generator(batch, [model.backbone(batch.tensors)])[0]
    truth = tk.GroundTruth.from_lists([t["boxes"] for t in targets], [t["labels"] for t in targets])
    matches = tk.match_boxes(truth, anchors, rule="ssd")

    figure = Figure(figsize=(7, 3.9), layout="constrained")
    figure.suptitle("Boxes (white) and the anchors matched with them (yellow)")
    for axes, image, target, match in zip(figure.subplots(1, len(images)), images, targets, matches, strict=True):
        axes.imshow(image.permute(1, 2, 0).cpu(), extent=(0, SIDE, SIDE, 0))
        outline(axes, anchors[match >= 0], "gold", 1)
        outline(axes, target["boxes"], "white", 2.5)
        axes.set(title=f"{int((match >= 0).sum())} of {len(anchors)} anchors", xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, nargs="?", default=Path("anchors.png"), help="where to save the picture")
    path = parser.parse_args().plot

    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = f"on {torch.cuda.get_device_name()}" if device == "cuda" else "interpreted on the CPU (there is no GPU)"
    print(f"Training an SSD through the Triton kernels, {where}", flush=True)
    torch.manual_seed(0)
    images, targets = make_batch(device)
    stock = make_model().to(device)
    patched = patch(copy.deepcopy(stock))
    runs = [(model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)) for model in (patched, stock)]
    with tk.configure(backend="triton"):
        for step in range(STEPS):
            ours, theirs = (train_step(model, optimizer, images, targets) for model, optimizer in runs)
            print(f"step {step}  patched {ours:.5f}  stock {theirs:.5f}", flush=True)
        draw_matches(patched, images, targets, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
