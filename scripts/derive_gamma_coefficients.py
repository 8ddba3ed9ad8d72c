"""Derive the constants of the incomplete gamma functions from their definitions, and write coefficients.py."""

from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import mpmath
from mpmath import mpf

TARGET = Path(__file__).parents[1] / "tkernels" / "ops" / "gamma" / "coefficients.py"
EPSILONS = (2.0**-23, 2.0**-52)
TEMME_TERMS = 43
DIGITS = 60
HEADER = '''"""Written by scripts/derive_gamma_coefficients.py. Lowest power first; a pair is float32, then float64."""
'''


class Fit(NamedTuple):
    """`function` on [low, high], to an absolute error of `tolerance` times the type's epsilon."""

    formula: str
    function: Callable[[Any], Any]
    low: float
    high: float
    tolerance: float = 1 / 4


def atanh_remainder(square: Any) -> Any:
    return mpmath.hyp2f1(1, 1.5, 2.5, square) / 3


def expm1_remainder(u: Any) -> Any:
    return mpmath.hyp1f1(1, 3, u) / 2


def scaled_erfcx(t: Any) -> Any:
    z = 3 * (1 + t) / (1 - t)
    return (1 + 2 * z) * mpmath.erfc(z) * mpmath.exp(z**2)


def stirling_correction(v: Any) -> Any:
    a = (1 - v) / v
    return mpmath.sqrt(2 * mpmath.pi * a) * (a / mpmath.e) ** a * mpmath.rgamma(a + 1)


def digamma_remainder(v: Any) -> Any:
    a = (1 - v) / v
    return a * (mpmath.log(a) - mpmath.digamma(a))


def reciprocal_gamma_remainder(t: Any) -> Any:
    return (mpmath.rgamma(t + 1.5) - 1) / (0.25 - t**2)


def scaled_digamma(t: Any) -> Any:
    return (t + 1.5) * mpmath.digamma(t + 1.5)


FITS = {
    "ATANH": Fit("(atanh(s) - s) / s^3, in s^2", atanh_remainder, 0, 0.25),
    "EXPM1": Fit("(exp(u) - 1 - u) / u^2, in u", expm1_remainder, -0.7, 0.7),
    "ERFCX": Fit("(1 + 2z) exp(z^2) erfc(z), in (z - 3) / (z + 3)", scaled_erfcx, -1, 1),
    "STIRLING": Fit("sqrt(2 pi a) (a / e)^a / Gamma(a + 1), in 1 / (a + 1)", stirling_correction, 0, 0.5),
    "DIGAMMA_FROM_ONE": Fit("a (log(a) - psi(a)), in 1 / (a + 1)", digamma_remainder, 0, 0.5),
    "RECIPROCAL_GAMMA": Fit(
        "(1 / Gamma(1 + a) - 1) / (a (1 - a)), in a - 1/2", reciprocal_gamma_remainder, -0.5, 0.5, 1 / 8
    ),
    "DIGAMMA_BELOW_ONE": Fit("(1 + a) psi(1 + a), in a - 1/2", scaled_digamma, -0.5, 0.5, 1 / 8),
}


def chebyshev_nodes(fit: Fit, count: int) -> list[Any]:
    middle, radius = (mpf(fit.high) + fit.low) / 2, (mpf(fit.high) - fit.low) / 2
    return [middle + radius * mpmath.cospi(mpf(2 * index + 1) / (2 * count)) for index in range(count)]


def interpolate(nodes: list[Any], values: list[Any]) -> list[Any]:
    """Newton's divided differences, multiplied out."""
    differences = list(values)
    for order in range(1, len(nodes)):
        for index in reversed(range(order, len(nodes))):
            differences[index] = (differences[index] - differences[index - 1]) / (nodes[index] - nodes[index - order])
    powers: list[Any] = []
    for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
        powers = [lower - node * same for lower, same in zip([difference, *powers], [*powers, 0], strict=True)]
    return powers


def shortest_polynomial(fit: Fit, epsilon: float) -> tuple[float, ...]:
    probes = [(t, fit.function(t)) for t in chebyshev_nodes(fit, 200)]
    for count in range(2, 40):
        nodes = chebyshev_nodes(fit, count)
        powers = interpolate(nodes, [fit.function(node) for node in nodes])
        if all(abs(mpmath.polyval(powers[::-1], t) - value) < fit.tolerance * epsilon for t, value in probes):
            return tuple(map(float, powers))
    raise ArithmeticError(f"no polynomial fits {fit.formula}")


def temme_coefficients(count: int) -> tuple[float, ...]:
    """The Taylor series of eta / mu, where eta^2 / 2 = mu - log(1 + mu), in exact rationals.

    Differentiating gives (mu^2)' = 2 eta (1 + mu). With mu = eta m(eta), the terms in eta^(n + 1) say that
    coefficient n of m^2 is 2 m[n - 1] / (n + 2).
    """
    m, inverse = [Fraction(1)], [Fraction(1)]
    for n in range(1, count):
        m.append(m[n - 1] / (n + 2) - sum((m[k] * m[n - k] for k in range(1, n)), Fraction(0)) / 2)
        inverse.append(-sum((m[k] * inverse[n - k] for k in range(1, n + 1)), Fraction(0)))
    return tuple(map(float, inverse))


def source() -> str:
    lines = [HEADER, "# fmt: off"]
    with mpmath.workdps(DIGITS):
        for name, fit in FITS.items():
            lines += [f"# {fit.formula} from {fit.low} to {fit.high}", f"{name} = ("]
            for epsilon in EPSILONS:
                lines += ["    (", *rows(shortest_polynomial(fit, epsilon), indent=8), "    ),"]
            lines += [")"]
    lines += ["# eta / mu, in eta, where eta^2 / 2 = mu - log(1 + mu)", "TEMME = ("]
    return "\n".join([*lines, *rows(temme_coefficients(TEMME_TERMS), indent=4), ")", ""])


def rows(values: tuple[float, ...], indent: int) -> list[str]:
    return [" " * indent + ", ".join(map(repr, values[start : start + 4])) + "," for start in range(0, len(values), 4)]


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
