"""What a call for statistics asks for, and the tensors that it fills."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import Number
from tkernels.records import TokenStats
from tkernels.templates.rows.batch import Batch, ParsedRowOptions

MAX_LABELS = 1024
# While the parts of a row are merged, its argmax is a float32.
MAX_ARGMAX_CLASSES = 2**24


class StatsOptions(NamedTuple):
    """Which values are wanted, or in a backward which have a `grad_output`.

    `row_max` is for one rank's share of the classes. `logsumexp` then leaves that out, so that ranks can be merged
    with all their digits, and a row of only -inf is no fault.

    With `remainder`, a token's labels are distinct and ascending, after any that are ignored. One more comes last, and
    only says whether the token counts. `log_prob` is then the logits of a softmax over fewer outcomes: each label's z,
    or -inf if it is ignored, and last the logsumexp of all other classes, each less the row's maximum. That maximum is
    a constant to the gradient, and no other value has one.
    """

    log_prob: bool
    entropy: bool
    logsumexp: bool
    argmax: bool = False
    mean_logit: bool = False
    log_sum_squares: bool = False
    row_max: bool = False
    remainder: bool = False
    first_class: Number = 0.0


def parse_stats(stats: str | Sequence[str]) -> tuple[str, ...]:
    names = (stats,) if isinstance(stats, str) else stats
    if not isinstance(names, (tuple, list, set, frozenset)) or any(name not in TokenStats._fields for name in names):
        raise ValueError(f"stats must name some of {', '.join(TokenStats._fields)}; got {stats!r}")
    return tuple([name for name in TokenStats._fields if name in names])


def wanted_names(stats: str | Sequence[str], target: Tensor | None, classes: int) -> tuple[str, ...]:
    """In the order of the fields. A target asks for `log_prob` by itself."""
    names = parse_stats(stats)
    if target is None and (not names or "log_prob" in names):
        raise ValueError(f"target must be given, unless stats names only other fields than log_prob; got {stats!r}")
    if "argmax" in names and classes > MAX_ARGMAX_CLASSES:
        raise ValueError(f"stats may name argmax for at most {MAX_ARGMAX_CLASSES} classes; got {classes}")
    return names if target is None or "log_prob" in names else ("log_prob", *names)


def parse_used_in_loss(used_in_loss: str | Sequence[str] | None, names: Sequence[str]) -> tuple[str, ...] | None:
    if used_in_loss is None:
        return None
    given = (used_in_loss,) if isinstance(used_in_loss, str) else used_in_loss
    allowed = TokenStats._fields[:3]
    choices = [name for name in names if name in allowed]
    if not isinstance(given, (tuple, list, set, frozenset)) or any(name not in choices for name in given):
        raise ValueError(
            f"used_in_loss must name some of {', '.join(allowed)}, and only those that are asked for; "
            f"got {used_in_loss!r}"
        )
    return tuple([name for name in choices if name in given])


def options_for(names: Sequence[str]) -> StatsOptions:
    return StatsOptions._make([*[name in names for name in StatsOptions._fields[:-1]], 0.0])


def named(names: Sequence[str], values: Sequence[Tensor]) -> TokenStats:
    return TokenStats(*[values[names.index(name)] if name in names else None for name in TokenStats._fields])


def names_beside(stats: str | Sequence[str], target: Tensor | None, classes: int) -> tuple[str, ...]:
    """For the `stats` of a loss, which may be none."""
    return wanted_names(stats, target, classes) if parse_stats(stats) else ()


def beside(names: Sequence[str], loss: Tensor, *values: Tensor) -> Tensor | tuple[Tensor, TokenStats]:
    return (loss, named(names, values)) if names else loss


def parse_temperature(temperature: float, input: Tensor) -> Number:
    """Its inverse."""
    value = arguments.finite_number("temperature", temperature)
    if not arguments.holds(value > 0):
        raise ValueError(f"temperature must be positive; got {value}")
    return 1 / arguments.as_number(value, input)


def tempered(common: ParsedRowOptions, inverse_temperature: Number) -> ParsedRowOptions:
    """cap * tanh(z / cap) / T is the same formula, with z / T and cap / T."""
    cap = None if common.softcap is None else common.softcap * inverse_temperature
    return common._replace(logit_scale=common.logit_scale * inverse_temperature, softcap=cap)


def require_target(target: Tensor | None, input: Tensor, ignore_index: int | None) -> None:
    if target is None:
        labels.require_no_ignore_index(ignore_index, "with target=None")
        return
    arguments.require_tensor("target", target, arguments.INTEGERS, input)
    tokens = input.shape[:-1]
    if not arguments.same_shape(target.shape[:-1] if target.ndim == input.ndim else target.shape, tokens):
        raise ValueError(
            f"target must have shape {list(tokens)}, which is input's without its last axis, or one more axis of "
            f"labels; got {list(target.shape)}"
        )
    if target.ndim == input.ndim and not 1 <= target.shape[-1] <= MAX_LABELS:
        raise ValueError(f"target must have from 1 to {MAX_LABELS} labels a token; got shape {list(target.shape)}")


def has_several_labels(batch: Batch) -> bool:
    return batch.target is not None and batch.target.ndim == batch.logits.ndim


# That many values have a gradient, and that many there are.
DIFFERENTIABLE, VALUES = 3, 7


class StatsOutputs(NamedTuple):
    """The values, and then what the kernels' backward needs. The last two serve several labels a token."""

    log_prob: Tensor | None = None
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_squares: Tensor | None = None
    row_max: Tensor | None = None
    saved: Tensor | None = None
    picked: Tensor | None = None
    row_labels: Tensor | None = None

    def part(self, rows: tuple[slice, ...] | slice) -> "StatsOutputs":
        return StatsOutputs._make([None if tensor is None else tensor[rows] for tensor in self])

    def as_outputs(self, like: Tensor) -> list[Tensor]:
        """An operator's outputs have fixed places, so one that is absent is an empty tensor."""
        return [like.new_empty(0) if tensor is None else tensor for tensor in self]


def empty_outputs(batch: Batch, saves: bool) -> StatsOutputs:
    logits, rows, options = batch.logits, batch.rows, batch.options
    dtype = acc_dtype(logits.dtype)
    several = has_several_labels(batch) and batch.common.kernels
    labels = rows if batch.target is None else batch.target.shape

    def empty(is_wanted: bool, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        return logits.new_empty(shape, dtype=dtype) if is_wanted else None

    return StatsOutputs._make(
        [
            empty(options.log_prob, labels, dtype),
            *[
                empty(getattr(options, name), rows, torch.int64 if name == "argmax" else dtype)
                for name in StatsOutputs._fields[1:VALUES]
            ],
            empty(several or (saves and batch.common.kernels), (*rows, 3), dtype),
            empty(several, labels, logits.dtype),
            empty(several, rows, torch.int32),
        ]
    )


def wanted_values(values: Sequence[Tensor | None], options: StatsOptions) -> list[Tensor]:
    return [value for value, want in zip(values[:VALUES], options, strict=False) if want and value is not None]
