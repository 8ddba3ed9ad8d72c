"""Train a small classifier on scikit-learn's digits three times: with torch's loss, and with two of the kernels'.

The runs share their weights and batches, so their loss curves should agree.
"""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import tkernels as tk

STEPS, BATCH, SMOOTHING = 60, 128, 0.05

Loss = Callable[[Tensor, nn.Linear, Tensor], Tensor]
LOSSES: dict[str, Loss] = {
    "torch": lambda hidden, head, labels: nn.functional.cross_entropy(head(hidden), labels, label_smoothing=SMOOTHING),
    "cross_entropy": lambda hidden, head, labels: tk.cross_entropy(head(hidden), labels, label_smoothing=SMOOTHING),
    "linear_cross_entropy": lambda hidden, head, labels: tk.linear_cross_entropy(
        hidden, head.weight, labels, linear_bias=head.bias, label_smoothing=SMOOTHING
    ),
}


def train(loss_of: Loss, images: Tensor, labels: Tensor) -> tuple[list[float], float]:
    """The loss at each step, and the accuracy on the last 297 digits, which training does not see."""
    torch.manual_seed(0)
    body, head = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(images.device), nn.Linear(64, 10).to(images.device)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.3, momentum=0.9)
    curve = []
    for batch in torch.randint(1500, (STEPS, BATCH)):
        optimizer.zero_grad()
        loss = loss_of(body(images[batch]), head, labels[batch])
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    right = head(body(images[1500:])).argmax(1) == labels[1500:]
    return curve, right.float().mean().item()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32, device=device), torch.tensor(digits, device=device)
    with tk.configure(backend="triton"):
        curves, accuracies = zip(*(train(loss_of, images, labels) for loss_of in LOSSES.values()), strict=True)
    print("step    ", *(f"{name:>21}" for name in LOSSES))
    for step, losses in enumerate(zip(*curves, strict=True)):
        print(f"{step:<8}", *(f"{loss:21.7f}" for loss in losses))
    print("accuracy", *(f"{accuracy:21.1%}" for accuracy in accuracies))


if __name__ == "__main__":
    main()
