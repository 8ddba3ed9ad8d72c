"""Every value and slope of the four functions, point by point, against mpmath."""

import functools
import math

import numpy as np
import pytest
import torch

import tkernels as tk
from scripts import derive_gamma_coefficients
from tests.gamma_oracle import FUNCTIONS
from tests.ops.gamma import scoring
from tests.support import name_of
from tkernels.ops.gamma import borders

each_function = pytest.mark.parametrize("name", FUNCTIONS)
each_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)


def test_the_coefficients_are_those_that_the_script_derives():
    assert derive_gamma_coefficients.TARGET.read_text(encoding="utf-8") == derive_gamma_coefficients.source()


@pytest.mark.slow
def test_the_oracle_agrees_with_the_golden_table():
    a, x, _, truth = scoring.golden_table()
    sample = {name: tuple(column[::97] for column in columns) for name, columns in truth.items()}
    torch.testing.assert_close(scoring.truth_at(a[::97], x[::97]), sample, rtol=3e-16, atol=1e-320)


@each_function
@each_precision
def test_golden_table(backend, name, dtype):
    a, x, regions, truth = scoring.golden_table()
    errors = scoring.assert_within_limits(backend, name, a.to(dtype), x.to(dtype), truth)
    info = torch.finfo(dtype)
    for index, (error, wanted) in enumerate(zip(errors, truth[name], strict=True)):
        # A result that rounds to 0, or a probability that rounds to 1, would flatter the median.
        telling = wanted.abs() > scoring.FORGIVEN_NORMALS * info.smallest_normal
        if index == 0 and not name.startswith("log"):
            telling &= wanted < 1 - info.eps
        for region in set(regions):
            chosen = error[telling & torch.from_numpy(regions == region)]
            assert len(chosen) < 20 or chosen.quantile(0.5) <= scoring.MEDIAN_LIMITS[dtype], region


@functools.cache
def border_points(dtype, seed):
    """Points with full significands on each border of the method, a few ulp from it and a little further."""
    random, count = np.random.default_rng(seed), 24
    small_below, temme_from = (pair[dtype == torch.float64] for pair in (borders.SMALL_BELOW, borders.TEMME_FROM))

    def between(low, high):
        return np.exp(random.uniform(math.log(low), math.log(high), count))

    def beside(border):
        return border * (1 + random.choice([0, torch.finfo(dtype).eps, 1e-3], count) * random.uniform(-4, 4, count))

    tiny, low, any_a, x = between(1e-6, 1), between(1, temme_from), between(1, 2000), between(1e-30, 0.7)
    pairs = [
        (tiny, beside(small_below)),
        (beside(1), between(1e-3, 30)),
        (beside(0.5), between(1e-30, 3)),
        (beside(temme_from), temme_from * between(1 / 3, 3)),
        (low, beside(low)),
        (any_a, beside(any_a)),
        (any_a, beside(any_a / 3)),
        (any_a, beside(any_a * 3)),
        (beside(math.log(0.5)) / np.log(x), x),
        (beside(borders.MIN_SHAPE), between(1e-30, 30)),
    ]
    a, x = (torch.tensor(np.concatenate(values), dtype=dtype) for values in zip(*pairs, strict=True))
    return a, x, scoring.truth_at(a, x)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@each_function
@each_precision
def test_along_the_borders(backend, name, dtype, seed):
    scoring.assert_within_limits(backend, name, *border_points(dtype, seed))


@pytest.mark.slow_to_interpret
@each_function
@each_precision
def test_subnormal_and_huge_arguments(backend, name, dtype):
    info = torch.finfo(dtype)
    subnormal = [info.smallest_normal * info.eps, info.smallest_normal / 3]
    a = torch.tensor([*subnormal, 1e-25, 1e-3, 0.4, 0.9, 1.0, 2.5, 1e20], dtype=dtype)
    x = torch.tensor([*subnormal, 1e-20, 0.5, 3.0, 1e4, 1e30, info.max], dtype=dtype)
    a, x = torch.cartesian_prod(a, x).unbind(1)
    scoring.assert_within_limits(backend, name, a, x, scoring.truth_at(a, x))


@each_precision
def test_the_centre_of_a_huge_shape(backend, dtype):
    """Q(a, a) = 1/2 - 1 / (3 sqrt(2 pi a)), and the slopes are +-1 / sqrt(2 pi a), to a relative 1 / a."""
    a = backend.tensor([1e7 if dtype == torch.float32 else 1e17, 1e30, torch.finfo(dtype).max], dtype)
    peak = (2 * math.pi) ** -0.5 / a.double().sqrt().cpu()
    expected = tuple(result.to(dtype) for result in (0.5 - peak / 3, peak, -peak))
    torch.testing.assert_close(scoring.evaluate(tk.gammaincc, a, a), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_known_values(backend):
    a, x = backend.tensor(2.0, torch.float64), backend.tensor([1.0, 800.0], torch.float64)
    assert tk.fused.gammaincc(a, x[0])[1].item() == pytest.approx(0.2761960457028, abs=1e-13)
    assert tk.log_gammaincc(a, x[1]).item() == pytest.approx(math.log(801) - 800, rel=1e-15)
