"""Distillation from a teacher's K classes: the dense loss on K + 1 outcomes, of which the last is any other class."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.frames.rows.batch import Batch, Common
from tkernels.host import arguments
from tkernels.host.reduction import reduce
from tkernels.host.values import reject
from tkernels.launcher.layout import Number
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.distill.declaration import DISTILL
from tkernels.ops.distill.options import Options
from tkernels.ops.distill.teachers import TopKTeacher
from tkernels.ops.token_stats.options import MOST_LABELS

PADDING = -1
LEAST_OTHER = torch.finfo(torch.float32).eps
# Log-probabilities that have been rounded to bfloat16 add up to within this of their true sum.
MASS_SLACK = 0.05
# Only a mask puts a logit this far below the largest.
MASKED = -1000.0
_BAD_DATA = (
    "tkernels: a label or a class of a TopKTeacher is out of range, a token's classes repeat, or its log_probs are no"
    " log-probabilities. tkernels.configure(check=True) names the value at fault"
)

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
    _require_shapes(teacher, input)
    indices = arguments.signed(teacher.indices).long()
    label = torch.zeros_like(indices[..., :1]) if target is None else target.long()[..., None]
    wanted = torch.ones_like(label, dtype=torch.bool)
    if target is not None and common.ignore_index is not None:
        wanted = label != common.ignore_index
    known = (indices >= 0) & wanted
    indices = torch.where(known, indices, PADDING)
    log_q = torch.where(known, teacher.log_probs.detach().to(arguments.wide(input.dtype)), -math.inf)
    mass = log_q.exp().sum(-1, keepdim=True)

    # A label that the K leave out is an outcome of its own, so that its log-probability keeps its digits.
    reads_label, listed = options.hard_weight is not None or "log_prob" in names, indices
    if reads_label:
        is_new = wanted & (indices != label).all(-1, keepdim=True)
        listed = torch.cat([indices, torch.where(is_new, label, PADDING)], -1)
    ascending, order = listed.sort(dim=-1, stable=True)
    ascending = _checked(ascending, order, indices, mass, torch.where(wanted, label, 0), classes)

    others = [name for name in names if name != "log_prob"]
    unreduced = Common._make((common.dim, PADDING, "none", *common[3:]))
    with_mark = torch.cat([ascending, torch.where(wanted, 0, PADDING)], -1)
    z, *values = stats_at(with_mark, unreduced, ["log_prob", "remainder", *others])
    z, other = torch.zeros_like(z[..., :-1]).scatter(-1, order, z[..., :-1]), z[..., -1:]
    if reads_label:
        log_p = log_softmax(torch.cat([z, other], -1))[..., :-1]
        log_prob = torch.where((listed == label) & wanted, log_p, 0.0).sum(-1)
        values = [log_prob, *values] if "log_prob" in names else values
        z, other = z[..., :-1], _log_add_exp(z[..., -1:], other)

    # Where the student has no other class, what the teacher's mass lacks of 1 is its rounding.
    is_whole = (other < MASKED) & (mass > 1 - MASS_SLACK)
    z = torch.cat([z, torch.where(is_whole, -math.inf, other)], -1)
    log_q = torch.cat([log_q, torch.where(is_whole, -math.inf, (1 - mass).clamp(min=LEAST_OTHER).log())], -1)
    if options.hard_weight is None:
        losses = _divergence(z, log_q, common, options)
    else:
        share = z.new_ones(()) * options.hard_weight
        # A divergence with no share may have infinite slopes, which a factor of 0 would not stop.
        losses = _divergence(torch.where(share == 1, z.detach(), z), log_q, common, options)
        losses = torch.where(share == 1, 0.0, (1 - share) * losses) - share * log_prob
    total = reduce(losses, common.reduction, divisor, losses.numel() if target is None else wanted.sum())
    return [total, *[value.detach() for value in values]]


def _divergence(z: Tensor, log_q: Tensor, common: Common, options: Options) -> Tensor:
    plain = Common(z.ndim - 1, None, "none", 1.0, None, common.kernels)
    return DISTILL(Batch(z, None, None, 1.0, plain, Options(1.0, options.odds, None, options.divergence), log_q))


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """Torch's has NaN slopes where both are -inf."""
    is_empty = (a == -math.inf) & (b == -math.inf)
    return torch.where(is_empty, -math.inf, torch.logaddexp(a, torch.where(is_empty, 0.0, b)))


def _require_shapes(teacher: TopKTeacher, input: Tensor) -> None:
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


def _checked(ascending: Tensor, order: Tensor, indices: Tensor, mass: Tensor, label: Tensor, classes: int) -> Tensor:
    """Stop the step for a bad teacher or label, or return `ascending`, through which a graph keeps the checks."""
    repeats = F.pad((ascending[..., 1:] == ascending[..., :-1]) & (ascending[..., 1:] != PADDING), (1, 0))
    is_heavy = mass > 1 + MASS_SLACK
    if not checks_values(indices):
        is_bad = repeats | (ascending >= classes) | (is_heavy | (label < 0) | (label >= classes))
        torch._assert_async(~is_bad.any(), _BAD_DATA)
        return ascending
    rule, limit = "a class is below the class count, {}, and padding is negative", torch.full((), classes, device="cpu")
    indices = reject(indices, indices >= classes, "IndexError", "teacher.indices", rule, limit)
    repeats = torch.zeros_like(repeats).scatter(-1, order, repeats)[..., : indices.shape[-1]]
    indices = reject(indices, repeats, "ValueError", "teacher.indices", "a token's classes must be distinct")
    rule = "they must be log-probabilities over the whole vocabulary, not logits"
    mass = reject(mass[..., 0], is_heavy[..., 0], "ValueError", "the summed probability of teacher.log_probs", rule)
    return torch.where((mass[..., None] < 0) | (indices[..., :1] < PADDING), PADDING, ascending)
