"""Distillation from a teacher's K classes: the student's log-probabilities there, and the dense loss on K + 1."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.frames.rows.batch import Batch, Common
from tkernels.host import arguments, labels
from tkernels.host.reduction import reduce
from tkernels.host.values import reject
from tkernels.launcher.layout import Number
from tkernels.ops.distill.declaration import DISTILL
from tkernels.ops.distill.options import Options
from tkernels.ops.distill.teachers import TopKTeacher
from tkernels.ops.token_stats.options import MOST_LABELS

LEAST_OTHER = torch.finfo(torch.float32).eps
# Log-probabilities that have been rounded to bfloat16 add up to within this of their true sum.
MOST_MASS = 1.05

# Takes [..., K] labels, the frame's options and some names, and gives those of the student's token statistics.
StatsAt = Callable[[Tensor, Common, Sequence[str]], list[Tensor]]


def loss(
    stats_at: StatsAt,
    teacher: TopKTeacher,
    target: Tensor | None,
    input: Tensor,
    classes: int,
    parsed: tuple[Number | None, Common],
    options: Options,
    names: Sequence[str],
) -> list[Tensor]:
    """The loss, and then the statistics that are named. `target` has been checked."""
    divisor, common = parsed
    ignore_index = common.ignore_index
    indices, known = _parse(teacher, input, classes, ignore_index)
    wanted = None if target is None or ignore_index is None else target.long() != ignore_index
    if wanted is not None and ignore_index is not None:
        indices, known = torch.where(wanted[..., None], indices, ignore_index), known & wanted[..., None]
    # A token's own label comes last. Without one, any class keeps a token of only padding from being ignored.
    any_class = int(ignore_index == 0 and classes > 1)
    own = torch.full_like(indices[..., :1], any_class) if target is None else target.long()[..., None]
    others = [name for name in names if name != "log_prob"]
    unreduced = Common._make((*common[:2], "none", *common[3:]))
    log_probs, *values = stats_at(torch.cat([indices, own], -1), unreduced, ["log_prob", *others])

    log_p, log_q = (
        _with_other(x, known) for x in (log_probs[..., :-1], teacher.log_probs.detach().to(log_probs.dtype))
    )
    share, hard = options.hard_weight, -log_probs[..., -1]
    if share is not None:
        share = hard.new_ones(()) * share
        # A divergence with no share may have infinite slopes, which a factor of 0 would not stop.
        log_p = torch.where(share == 1, log_p.detach(), log_p)
    plain = Common(log_p.ndim - 1, None, "none", 1.0, None, common.kernels)
    losses = DISTILL(Batch(log_p, None, None, 1.0, plain, Options(1.0, options.odds, None, options.divergence), log_q))
    # Even at no weight, a bad label has to show.
    if share is None:
        losses = losses + torch.where(hard.isnan(), hard, 0.0)
    else:
        losses = torch.where(share == 1, 0.0, (1 - share) * losses) + share * hard
    total = reduce(losses, common.reduction, divisor, losses.numel() if wanted is None else wanted.sum())
    return [total, *[value.detach() for value in ([-hard] if "log_prob" in names else []) + values]]


def _with_other(log_probs: Tensor, known: Tensor) -> Tensor:
    log_probs = torch.where(known, log_probs, -math.inf)
    other = (1 - log_probs.exp().sum(-1, keepdim=True)).clamp(min=LEAST_OTHER)
    return torch.cat([log_probs, other.log()], -1)


def _parse(teacher: TopKTeacher, input: Tensor, classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """The indices as int64, and which of them are no padding."""
    indices, log_probs = teacher
    arguments.require_tensor("teacher.indices", indices, arguments.INTEGERS, input)
    arguments.require_tensor("teacher.log_probs", log_probs, arguments.FLOATS, input)
    fits = indices.ndim == input.ndim and arguments.same_shape(indices.shape[:-1], input.shape[:-1])
    if not fits or not 1 <= indices.shape[-1] <= MOST_LABELS:
        raise ValueError(
            f"teacher.indices must have input's tokens, {list(input.shape[:-1])}, and then from 1 to {MOST_LABELS} "
            f"classes; got shape {list(indices.shape)}"
        )
    if not arguments.same_shape(log_probs.shape, indices.shape):
        raise ValueError(
            f"teacher.log_probs must have the shape of its indices, {list(indices.shape)}; got {list(log_probs.shape)}"
        )
    indices = labels.checked_labels(indices, classes, ignore_index, "teacher.indices").long()
    known = torch.logical_or(*labels.classify(indices, classes, ignore_index))
    if checks_values(indices):
        ordered, order = indices.sort(dim=-1, stable=True)
        repeats = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
        repeated = known & torch.zeros_like(known).scatter(-1, order, repeats)
        indices = reject(indices, repeated, "ValueError", "teacher.indices", "a token's classes must be distinct")
        mass = torch.where(known, log_probs.detach().float().exp(), 0.0).sum(-1)
        rule = "they must be log-probabilities over the whole vocabulary, not logits"
        mass = reject(mass, mass > MOST_MASS, "ValueError", "the summed probability of teacher.log_probs", rule)
        # Under torch.compile, using the result keeps the check in the graph.
        known = known & ~(mass > MOST_MASS)[..., None]
    return indices, known
