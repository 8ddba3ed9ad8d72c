"""Train a small Deformable DETR on coloured rectangles through the Triton kernels.

The model is transformers' own, and one call to `tk.patch` changes its matching and its loss. An unpatched copy takes
the same steps beside it, so the two columns of losses check each other.
"""

import copy

import torch
from torch import Tensor, nn
from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

import tkernels as tk

SIDE = 64
STEPS = 8
# (cx, cy, w, h) in fractions of the image. A label is the rectangle's colour channel.
BOXES = [[[0.27, 0.25, 0.41, 0.31], [0.7, 0.69, 0.34, 0.5]], [[0.48, 0.67, 0.66, 0.41]]]
LABELS = [[0, 2], [1]]

Target = dict[str, Tensor]


def make_batch(device: str) -> tuple[Tensor, list[Target]]:
    images = 0.25 * torch.rand(len(BOXES), 3, SIDE, SIDE)
    targets = []
    for image, boxes, labels in zip(images, BOXES, LABELS, strict=True):
        for (x, y, width, height), label in zip(boxes, labels, strict=True):
            rows = slice(round(SIDE * (y - height / 2)), round(SIDE * (y + height / 2)))
            columns = slice(round(SIDE * (x - width / 2)), round(SIDE * (x + width / 2)))
            image[label, rows, columns] += 0.5
        targets.append({"boxes": torch.tensor(boxes).to(device), "class_labels": torch.tensor(labels).to(device)})
    return images.to(device), targets


def make_model() -> nn.Module:
    config = DeformableDetrConfig(
        backbone_config=ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1]),
        num_feature_levels=1,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        dropout=0.0,
        num_queries=10,
        id2label={0: "red", 1: "green", 2: "blue"},
        auxiliary_loss=True,
    )
    return DeformableDetrForObjectDetection(config)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, targets: list[Target]) -> float:
    loss: Tensor = model(images, labels=targets).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = f"on {torch.cuda.get_device_name()}" if device == "cuda" else "interpreted on the CPU (there is no GPU)"
    print(f"Training a Deformable DETR through the Triton kernels, {where}", flush=True)
    torch.manual_seed(0)
    images, targets = make_batch(device)
    stock = make_model().to(device)
    patched = tk.patch(copy.deepcopy(stock))
    runs = [(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)) for model in (patched, stock)]
    with tk.configure(backend="triton"):
        for step in range(STEPS):
            ours, theirs = (train_step(model, optimizer, images, targets) for model, optimizer in runs)
            print(f"step {step}  patched {ours:.5f}  stock {theirs:.5f}", flush=True)


if __name__ == "__main__":
    main()
