"""Train a linear support vector machine on scikit-learn's breast cancer data, through the Triton kernels.

The objective is 0.5 * |w|^2 + the summed hinge loss, over standardised features and a column of ones.
LIBLINEAR solves the same problem by another method, so its optimum checks the loss and the gradient.
"""

import torch
from numpy import ndarray
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler, add_dummy_feature
from sklearn.svm import LinearSVC
from torch import Tensor

import tkernels as tk

STEPS = 500
LEARNING_RATE = 0.01


def load_table() -> tuple[ndarray, ndarray]:
    measurements, diagnoses = load_breast_cancer(return_X_y=True)
    return add_dummy_feature(StandardScaler().fit_transform(measurements)), diagnoses


def train(features: Tensor, labels: Tensor) -> Tensor:
    weights = torch.zeros_like(features[0], requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=LEARNING_RATE, momentum=0.95, nesterov=True)
    # The optimum sits on kinks, where the gradient never vanishes, so the step has to.
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1e-3 ** (1 / STEPS))
    for step in range(STEPS):
        optimizer.zero_grad()
        value = objective(weights, features, labels)
        value.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}   objective {value.item():10.6f}", flush=True)
    return weights.detach()


def objective(weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    return 0.5 * weights.dot(weights) + tk.hinge_loss(features @ weights, labels, reduction="sum")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = f"on {torch.cuda.get_device_name()}" if device == "cuda" else "interpreted on the CPU (there is no GPU)"
    print(f"Training a linear SVM through the Triton kernels, {where}")

    table, diagnoses = load_table()
    features, labels = torch.tensor(table, device=device), torch.tensor(diagnoses, device=device)
    with tk.configure(backend="triton"):
        weights = train(features, labels)
        reached = float(objective(weights, features, labels))
        accuracy = float(tk.mean(((features @ weights > 0) == labels).double()))

    solver = LinearSVC(loss="hinge", fit_intercept=False, tol=1e-9, max_iter=10**6, random_state=0)
    best = solver.fit(table, diagnoses).coef_[0]
    optimum = 0.5 * best @ best + (1 - (2 * diagnoses - 1) * (table @ best)).clip(min=0).sum()
    print(f"tkernels   objective {reached:.6f}, training accuracy {accuracy:.1%}")
    print(f"LIBLINEAR  optimum   {optimum:.6f}, relative gap {reached / optimum - 1:.1e}")


if __name__ == "__main__":
    main()
