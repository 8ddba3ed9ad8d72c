from typing import NamedTuple

from torch import Tensor

from tkernels.host import arguments
from tkernels.launcher.layout import Number
from tkernels.ops.token_stats.options import parse_temperature

DIVERGENCES = ("kl", "reverse_kl", "jsd", "tvd")


class Options(NamedTuple):
    """`odds` is beta / (1 - beta), from which float32 gets both with all their digits.

    A head's scale and cap belong to its model and never change, so the teacher's are constants. A cap of 0 is none.
    """

    inverse_temperature: Number
    odds: Number
    hard_weight: Number | None
    divergence: str
    teacher_scale: float = 1.0
    teacher_cap: float = 0.0


def parse_options(
    divergence: str, beta: float | None, temperature: float, hard_weight: float, input: Tensor
) -> Options:
    if divergence not in DIVERGENCES:
        raise ValueError(f"divergence must be 'kl', 'reverse_kl', 'jsd' or 'tvd'; got {divergence!r}")
    beta = None if beta is None else arguments.finite_number("beta", beta)
    if beta is not None and divergence != "jsd":
        raise ValueError(f"beta needs divergence='jsd', whose mixture it sets; got {beta} with {divergence!r}")
    beta = 0.5 if beta is None else beta
    if not arguments.holds(beta > 0, beta < 1):
        raise ValueError(
            f"beta must lie strictly between 0 and 1, where the JSD is not 0; got {beta}. "
            f"For its limit there, up to a factor, use divergence={'kl' if beta <= 0 else 'reverse_kl'!r} and no beta"
        )
    hard = arguments.finite_number("hard_weight", hard_weight)
    if not arguments.holds(hard >= 0, hard <= 1):
        raise ValueError(f"hard_weight must be from 0 to 1; got {hard}")
    share = arguments.as_number(beta, input)
    hard_number = None if arguments.surely(hard == 0) else arguments.as_number(hard, input)
    return Options(parse_temperature(temperature, input), share / (1 - share), hard_number, divergence)
