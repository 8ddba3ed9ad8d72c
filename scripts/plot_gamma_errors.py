"""Measure what docs/gamma.md reports on accuracy: print the table's scores, and draw docs/gamma-errors.png.

Run it from the repository's root as `python -m scripts.plot_gamma_errors`. The kernels are interpreted on the CPU.
"""

import torch
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from tabulate import tabulate

import tkernels as tk
from tests.gamma_oracle import FUNCTIONS
from tests.ops.gamma import scoring
from tests.support import ROOT, name_of
from tkernels.catalog import OPS


def worst_scores(dtype: torch.dtype) -> list[float]:
    """Of values, logarithms, gradients in a and gradients in x."""
    a, x, _, truth = scoring.golden_table()
    worst = torch.zeros(len(FUNCTIONS), 3)
    for row, name in enumerate(FUNCTIONS):
        results = scoring.evaluate(getattr(tk, name), a.to(dtype), x.to(dtype))
        worst[row] = torch.stack(scoring.scaled_errors(name, results, truth)).amax(1)
    return [float(part.max()) for part in (worst[:2, 0], worst[2:, 0], worst[:, 1], worst[:, 2])]


def draw() -> Figure:
    shapes = torch.logspace(-3, 6, 37)
    offsets = torch.linspace(-12, 16, 43)
    a = shapes.expand(len(offsets), -1)
    x = a * (offsets[:, None] / (1 + a).sqrt()).exp()
    truth = scoring.truth_at(a, x)
    panels = {
        "Q": ("gammaincc", 0),
        "log Q": ("log_gammaincc", 0),
        "dQ/dx": ("gammaincc", 2),
        "dQ/da": ("gammaincc", 1),
    }
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex=True, sharey=True)
    colors = colormaps["viridis"].with_extremes(over="red")
    scale = LogNorm(0.1, 1e7)
    for (ours, theirs), (title, (name, index)) in zip(grid.T, panels.items(), strict=True):
        leaf = x.clone().requires_grad_()
        value = OPS[name].eager(a, leaf)
        (by_x,) = torch.autograd.grad(value.sum(), leaf)
        answers = {"tkernels": scoring.evaluate(OPS[name].function, a, x), "torch": (value.detach(), by_x, by_x)}
        for axes, (library, results) in zip((ours, theirs), answers.items(), strict=True):
            axes.set(title=f"{library}: {title}", xscale="log")
            if (library, index) == ("torch", 1):
                axes.text(0.5, 0.5, "not implemented", ha="center", transform=axes.transAxes)
                continue
            error = scoring.scaled_errors(name, results, truth)[index]
            shown = error.clamp(0.1, 1e7).masked_fill(error.isinf(), 1e8)
            mesh = axes.pcolormesh(shapes, offsets, shown, cmap=colors, norm=scale)
    figure.supxlabel("a")
    figure.supylabel("log(x / a) sqrt(1 + a)")
    figure.suptitle(f"float32 against mpmath, on the CPU: interpreted kernels, and torch {torch.__version__}")
    figure.colorbar(mesh, ax=grid, extend="max", label="Relative error / (eps K). Red: not finite")
    return figure


def main() -> None:
    rows = []
    for backend in ("triton", "reference"):
        with tk.configure(backend=backend):
            rows += [[backend, name_of(dtype), *worst_scores(dtype)] for dtype in scoring.LIMITS]
    print(tabulate(rows, ["Backend", "Type", "P, Q", "Logarithms", "d/da", "d/dx"], "github", floatfmt=".1f"))
    with tk.configure(backend="triton"):
        draw().savefig(ROOT / "docs" / "gamma-errors.png", dpi=100)


if __name__ == "__main__":
    main()
