"""Fit a gamma distribution to right-censored survival times, through the Triton kernels, and plot it.

The data are the days that 69 patients lived after a heart transplant at Stanford; 24 were alive when observation
ended. They come with statsmodels, from R. Miller (1976), "Least squares regression with censored data",
Biometrika 63 (3). SciPy maximises the same likelihood without gradients, so its fit checks this one.
"""

import argparse
from pathlib import Path

import scipy.stats
import statsmodels.datasets.heart
import torch
from matplotlib.figure import Figure
from torch import Tensor

import tkernels as tk


def fit(days: Tensor, died: Tensor) -> tuple[float, float]:
    """The shape and the scale. Optimising their logarithms keeps them positive."""
    logs = torch.stack([days.new_zeros(()), days.mean().log()]).requires_grad_()
    optimizer = torch.optim.LBFGS([logs], tolerance_grad=1e-9, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure() -> float:
        optimizer.zero_grad()
        shape, scale = logs.exp()
        loss = tk.gamma_nll_loss(shape, 1 / scale, days, died)
        loss.backward()
        return loss.item()

    optimizer.step(closure)
    shape, scale = logs.exp().tolist()
    return shape, scale


def plot(observed: scipy.stats.CensoredData, censored: list[float], shape: float, scale: float, path: Path) -> None:
    kaplan_meier = scipy.stats.ecdf(observed).sf
    days = torch.linspace(0, float(kaplan_meier.quantiles[-1]), 500, dtype=torch.float64)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Days after the transplant", ylabel="Share alive", ylim=(0, 1.02))
    axes.step([0, *kaplan_meier.quantiles], [1, *kaplan_meier.probabilities], where="post", label="Kaplan-Meier")
    axes.plot(censored, kaplan_meier.evaluate(censored), "|", color="C0", markersize=9, label="Censored")
    axes.plot(days, tk.gammaincc(shape, days / scale), color="C1", label=f"Gamma: shape {shape:.3f}, scale {scale:.0f}")
    axes.set_title("Stanford heart transplants (Miller, 1976)")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, nargs="?", default=Path("survival.png"), help="where to save the plot")
    path = parser.parse_args().plot

    device = "cuda" if torch.cuda.is_available() else "cpu"
    where = f"on {torch.cuda.get_device_name()}" if device == "cuda" else "interpreted on the CPU (there is no GPU)"
    print(f"Fitting a censored gamma model through the Triton kernels, {where}", flush=True)
    table = statsmodels.datasets.heart.load_pandas().data
    days, died = table["survival"].to_numpy(), table["censors"].to_numpy() == 1
    with tk.configure(backend="triton"):
        shape, scale = fit(torch.tensor(days, device=device), torch.tensor(died, device=device))
    observed = scipy.stats.CensoredData.right_censored(days, ~died)
    their_shape, _, their_scale = scipy.stats.gamma.fit(observed, floc=0)
    print(f"tkernels  shape {shape:.6f}  scale {scale:.3f}")
    print(f"SciPy     shape {their_shape:.6f}  scale {their_scale:.3f}")
    plot(observed, days[~died].tolist(), shape, scale, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
