"""The pointwise error that docs/gamma.md defines, and its limits."""

import numpy as np
import torch

import tkernels as tk
from tests import gamma_oracle
from tests.support import ROOT

# The largest error of a value, a logarithm, a slope in a and a slope in x; then the median of a region.
LIMITS = {torch.float32: (12, 20, 30, 24), torch.float64: (6, 8, 24, 24)}
MEDIAN_LIMITS = {torch.float32: 3, torch.float64: 2}
FORGIVEN_NORMALS = 1024


def golden_table():
    """The points, each one's region, and the truth by function: the value and its slopes."""
    with np.load(ROOT / "tests" / "golden" / "gamma_table.npz") as file:
        regions = file["region"]
        column = {key: torch.from_numpy(file[key]).double() for key in file if key != "region"}
    truth = {
        "gammaincc": (column["q"], column["dq_da"], column["dq_dx"]),
        "gammainc": (column["p"], -column["dq_da"], -column["dq_dx"]),
        "log_gammaincc": (column["log_q"], column["dlogq_da"], column["dlogq_dx"]),
        "log_gammainc": (column["log_p"], column["dlogp_da"], column["dlogp_dx"]),
    }
    return column["a"], column["x"], regions, truth


def truth_at(a, x):
    return {
        name: gamma_oracle.pointwise(lambda *point, name=name: gamma_oracle.tails(*point)[name], a, x)
        for name in gamma_oracle.FUNCTIONS
    }


def evaluate(function, first, second, *rest, **options):
    """The value and both gradients, on the CPU."""
    leaves = first.detach().requires_grad_(), second.detach().requires_grad_()
    value = function(*leaves, *rest, **options)
    return tuple(
        result.cpu() for result in (value.detach(), *torch.autograd.grad(value, leaves, torch.ones_like(value)))
    )


def scaled_errors(name, results, truth):
    """For the value and each slope: relative error over eps K. It is infinite for NaN and a needless infinity."""
    log_p, log_q = truth["log_gammainc"][0], truth["log_gammaincc"][0]
    amplification = 1 - torch.minimum(log_p, log_q)
    if name.startswith("log"):
        amplification = torch.where(truth[name][0] <= torch.minimum(log_p, log_q), 1, amplification)
    errors = []
    for got, wanted in zip(results, truth[name], strict=True):
        info = torch.finfo(got.dtype)
        miss = ((got.double() - wanted).abs() - FORGIVEN_NORMALS * info.smallest_normal).clamp(min=0)
        error = (miss / wanted.abs() / (info.eps * amplification)).nan_to_num(torch.inf, torch.inf)
        errors.append(error.masked_fill((miss == 0) | (got.isinf() & (got == wanted.to(got.dtype))), 0))
    return errors


def assert_within_limits(backend, name, a, x, truth):
    """Returns the errors."""
    errors = scaled_errors(name, evaluate(getattr(tk, name), backend.tensor(a), backend.tensor(x)), truth)
    of_value, of_log, *of_grads = LIMITS[a.dtype]
    limits = of_log if name.startswith("log") else of_value, *of_grads
    for what, error, limit in zip(("value", "d/da", "d/dx"), errors, limits, strict=True):
        worst = error.argmax()
        assert error[worst] <= limit, f"{what} of {name}({a[worst].item()!r}, {x[worst].item()!r})"
    return errors
