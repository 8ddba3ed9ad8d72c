"""Distillation from a teacher's K classes: the dense loss on K + 1 outcomes, of which the last is any other class."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.reduction import reduce
from tkernels.host.values import checks_in_torch, reject
from tkernels.launcher.layout import Number
from tkernels.ops.cross_entropy.api import cross_entropy
from tkernels.ops.distill.declaration import DISTILL
from tkernels.ops.distill.reference import DistillOptions
from tkernels.ops.token_stats.options import MAX_LABELS
from tkernels.records import TopKTeacher
from tkernels.templates.rows.batch import Batch, ParsedRowOptions

PADDING = -1
MIN_OTHER = torch.finfo(torch.float32).eps
# Log-probabilities that have been rounded to bfloat16 add up to within this of their true sum.
MASS_SLACK = 0.05
# Only a mask puts a logit this far below the largest.
MASKED = -1000.0

# Takes [..., K] labels, the template's options and some names, and gives those of the student's token statistics.
StatsAt = Callable[[Tensor, ParsedRowOptions, Sequence[str]], list[Tensor]]


def loss(
    stats_at: StatsAt,
    teacher: TopKTeacher,
    target: Tensor | None,
    input: Tensor,
    classes: int,
    parsed: tuple[Number | None, ParsedRowOptions],
    options: DistillOptions,
    names: Sequence[str],
) -> list[Tensor]:
    """The loss, and then the statistics that are named. `target` has been checked."""
    divisor, common = parsed
    _require_shapes(teacher, input)
    indices = arguments.signed(teacher.indices).long()
    known = indices >= 0
    label = None if target is None else target.long()[..., None]
    wanted = None
    if label is not None:
        wanted = (
            torch.ones_like(label, dtype=torch.bool) if common.ignore_index is None else label != common.ignore_index
        )
        # A label that is negative, and so bad, must not pass for padding.
        known = known & wanted
        label = torch.where(wanted, torch.where(label < 0, classes, label), PADDING)
    indices = torch.where(known, indices, PADDING)
    log_q = torch.where(known, teacher.log_probs.detach().to(arguments.acc_dtype(input.dtype)), -math.inf)
    indices, mass = _checked(indices, log_q.exp().sum(-1), classes)

    # A label that the K leave out is an outcome of its own at first, so that its log-probability keeps its digits.
    own = label if options.hard_weight is not None or "log_prob" in names else None
    if own is not None:
        indices = torch.cat([indices, torch.where((indices == own).any(-1, keepdim=True), PADDING, own)], -1)
        log_q = F.pad(log_q, (0, 1), value=-math.inf)
    ascending, order = indices.sort(dim=-1)
    others = [name for name in names if name != "log_prob"]
    unreduced = common._replace(ignore_index=PADDING, reduction="none")
    listed = F.pad(ascending, (0, 1)) if label is None else torch.cat([ascending, label], -1)
    z, *values = stats_at(listed, unreduced, ["log_prob", "remainder", *others])
    if own is not None:
        place = torch.where(own == PADDING, PADDING, torch.searchsorted(ascending.contiguous(), own.contiguous()))
        hard = cross_entropy(z, place[..., 0], dim=-1, ignore_index=PADDING, reduction="none")
        values = [-hard, *values] if "log_prob" in names else values
        z = _joined_with_last(z, order == indices.shape[-1] - 1)

    # Where the student has no other class, what the teacher's mass lacks of 1 is its rounding.
    is_whole = F.pad(((z[..., -1] < MASKED) & (mass > 1 - MASS_SLACK))[..., None], (indices.shape[-1], 0))
    log_q = torch.cat([log_q.gather(-1, order), (1 - mass).clamp(min=MIN_OTHER).log()[..., None]], -1)
    z, log_q = torch.where(is_whole, -math.inf, z), torch.where(is_whole, -math.inf, log_q)
    share = options.hard_weight
    if share is None:
        losses = _divergence(z, log_q, common, options)
    elif not isinstance(share, Tensor):
        losses = hard if share == 1 else (1 - share) * _divergence(z, log_q, common, options) + share * hard
    else:
        share = share.to(z.dtype)
        # A divergence with no share may have infinite gradients, which a factor of 0 would not stop.
        losses = _divergence(torch.where(share == 1, z.detach(), z), log_q, common, options)
        losses = torch.where(share == 1, 0.0, (1 - share) * losses) + share * hard
    total = reduce(losses, common.reduction, divisor, losses.numel() if wanted is None else wanted.sum())
    return [total, *[value.detach() for value in values]]


def _divergence(z: Tensor, log_q: Tensor, common: ParsedRowOptions, options: DistillOptions) -> Tensor:
    plain = ParsedRowOptions(z.ndim - 1, None, "none", 1.0, None, common.kernels)
    return DISTILL(Batch(z, None, None, 1.0, plain, DistillOptions(1.0, options.odds, None, options.divergence), log_q))


def _joined_with_last(z: Tensor, joins: Tensor) -> Tensor:
    """The outcomes with one of each row moved into the last."""
    joins = F.pad(joins, (0, 1), value=True)
    lowest = torch.finfo(z.dtype).min
    # A logsumexp of only -inf has gradients of NaN.
    last = torch.where(joins, z, lowest).clamp(min=lowest).logsumexp(-1, keepdim=True)
    return torch.cat([torch.where(joins, -math.inf, z)[..., :-1], torch.where(last == lowest, -math.inf, last)], -1)


def _require_shapes(teacher: TopKTeacher, input: Tensor) -> None:
    indices, log_probs = teacher
    arguments.require_tensor("teacher.indices", indices, arguments.INTEGERS, input)
    arguments.require_tensor("teacher.log_probs", log_probs, arguments.FLOATS, input)
    fits = indices.ndim == input.ndim and arguments.same_shape(indices.shape[:-1], input.shape[:-1])
    if not fits or not 1 <= indices.shape[-1] <= MAX_LABELS:
        raise ValueError(
            f"teacher.indices must have input's tokens, {list(input.shape[:-1])}, and then from 1 to {MAX_LABELS} "
            f"classes; got shape {list(indices.shape)}"
        )
    if not arguments.same_shape(log_probs.shape, indices.shape):
        raise ValueError(
            f"teacher.log_probs must have the shape of its indices, {list(indices.shape)}; got {list(log_probs.shape)}"
        )


def _checked(indices: Tensor, mass: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The kernels can vet the classes, but never see the teacher's mass."""
    if checks_in_torch(indices):
        rule = "a class is below the class count, {}, and padding is negative"
        limit = torch.full((), classes, device="cpu")
        indices = reject(indices, indices >= classes, "IndexError", "teacher.indices", rule, limit)
        ascending, order = indices.sort(dim=-1, stable=True)
        repeats = F.pad(ascending[..., 1:] == ascending[..., :-1], (1, 0))
        repeats = torch.zeros_like(repeats).scatter(-1, order, repeats) & (indices != PADDING)
        indices = reject(indices, repeats, "ValueError", "teacher.indices", "a token's classes must be distinct")
    rule = "they must be log-probabilities over the whole vocabulary, not logits"
    return indices, reject(
        mass, mass > 1 + MASS_SLACK, "ValueError", "the summed probability of teacher.log_probs", rule
    )
