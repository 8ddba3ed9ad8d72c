"""The options that every cross entropy shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments, labels
from tkernels.host.reduction import parse_normalizer, parse_reduction
from tkernels.ops.cross_entropy.options import Options


class Settings(NamedTuple):
    """A call's options, as the user gave them."""

    ignore_index: int | None
    reduction: str
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: float | Tensor | None


def parse(settings: Settings, input: Tensor, dim: int, classes: int | Tensor) -> tuple[Tensor | None, Options]:
    """The divisor, if it is a tensor, and the other options. `classes` is a tensor if ranks had to add it up."""
    smoothing = arguments.finite_number("label_smoothing", settings.label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {smoothing}")
    logit_scale = arguments.finite_number("logit_scale", settings.logit_scale)
    softcap = None if settings.softcap is None else arguments.finite_number("softcap", settings.softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None; got {softcap}")
    z_loss = arguments.finite_number("z_loss", settings.z_loss)
    if z_loss < 0:
        raise ValueError(f"z_loss must not be negative; got {z_loss}")
    reduction = parse_reduction(settings.reduction)
    divisor, divisor_tensor = parse_normalizer(settings.normalizer, reduction, input)

    # torch 2.11 would fix the value of a symbolic float that met any arithmetic before it became a tensor.
    changing = arguments.if_symbolic(smoothing, input)
    share = smoothing if changing is None else changing
    spread = None if smoothing == 0 else share / (classes if isinstance(classes, Tensor) else max(classes, 1))
    numbers, dials = [logit_scale, softcap, None if z_loss == 0 else z_loss, 1 - share, spread], None
    if isinstance(spread, Tensor) or torch.compiler.is_compiling():
        numbers, dials = _dials(numbers, input)
    ignore_index = labels.parse_ignore_index(settings.ignore_index)
    return divisor_tensor, Options(dim, ignore_index, reduction, divisor, *numbers, dials, uses_kernels(input))  # type: ignore[arg-type, call-arg]


def _dials(numbers: list[float | Tensor | None], input: Tensor) -> tuple[list[float | Tensor | None], Tensor | None]:
    """The numbers as they are or, if any is not known here and now, placeholders and a tensor of them."""
    if not any(isinstance(x, Tensor) or (x is not None and arguments.is_symbolic(x)) for x in numbers):
        return numbers, None
    one = input.new_ones((), dtype=torch.float64)
    dials = torch.stack([one * (0.0 if x is None else x) for x in numbers])
    return [None if x is None else 1.0 for x in numbers], dials
