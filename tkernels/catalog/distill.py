"""The contract tests and the benchmark pass tensors by name, so the teacher's head comes here spelt out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog import linear_cross_entropy as linear
from tkernels.catalog.spec import LARGE, Arguments, Case, Goal, Op, Sampler, Shape, Workload, standing_for
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.nn import DistillLoss
from tkernels.ops.distill import api
from tkernels.records import LinearTeacher

QWEN, QWEN_JSD = "Qwen 3, 1024 from 2048", "Qwen 3, 1024 from 2048, JSD"


@standing_for(api.linear_distill_loss)
def _linear_distill_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_linear_weight: Tensor,
    target: Tensor | None = None,
    teacher_softcap: float | None = None,
    normalizer: float | Tensor | None = None,
    ignore_index: int | None = -100,
    **options: Any,
) -> Any:
    teacher = LinearTeacher(teacher_input, teacher_linear_weight, softcap=teacher_softcap)
    options |= {"normalizer": normalizer, "ignore_index": ignore_index}
    return api.linear_distill_loss(input, linear_weight, teacher, target, **options)


def eager(
    input: Tensor,
    teacher: Tensor,
    target: Tensor | None = None,
    divergence: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: float | Tensor | None = None,
) -> Tensor:
    z = input.to(acc_dtype(input.dtype))
    t = teacher.detach().to(acc_dtype(input.dtype))
    z = z if logit_scale == 1 else z * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    log_p, log_q = ((x if temperature == 1 else x / temperature).log_softmax(-1) for x in (z, t))

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return torch.nn.functional.kl_div(log_b, log_a, reduction="none", log_target=True).sum(-1)

    if divergence == "jsd":
        log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log(1 - beta))
        losses = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    elif divergence == "tvd":
        losses = (log_p.exp() - log_q.exp()).abs().sum(-1) / 2
    else:
        losses = kl(log_q, log_p) if divergence == "kl" else kl(log_p, log_q)
    ignored = -100 if ignore_index is None else ignore_index
    counts = torch.ones_like(losses, dtype=torch.bool) if target is None else target.long() != ignored
    if hard_weight and target is not None:
        hard = torch.nn.functional.cross_entropy(z, target.long(), ignore_index=ignored, reduction="none")
        losses = (1 - hard_weight) * losses + hard_weight * hard
    losses = losses * counts
    if reduction == "none":
        return losses
    return losses.sum() / (1 if reduction == "sum" else counts.sum() if normalizer is None else normalizer)


def _linear_eager(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int | None = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    teacher = torch.nn.functional.linear(teacher_input, teacher_linear_weight).to(acc_dtype(input.dtype))
    teacher = teacher if teacher_softcap is None else teacher_softcap * torch.tanh(teacher / teacher_softcap)
    return eager(torch.nn.functional.linear(input, linear_weight, linear_bias), teacher, reduction=reduction, **options)


def _baseline(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The baselines know the two KLs as the ends of beta."""

    def call(
        input: Tensor,
        linear_weight: Tensor,
        teacher_input: Tensor,
        teacher_linear_weight: Tensor,
        target: Tensor,
        divergence: str = "kl",
    ) -> Tensor:
        beta = {"kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}[divergence]
        return function(input, linear_weight, teacher_input, teacher_linear_weight, target, beta)

    return call


def _trl() -> Callable[..., Any]:
    from trl.trainer.distillation_trainer import ChunkedDivergenceFunction as Function

    def mean(x: Tensor, w: Tensor, teacher_x: Tensor, teacher_w: Tensor, target: Tensor, beta: float) -> Any:
        """Its trainer first picks the tokens that count, which are all here."""
        return Function.apply(x, w, None, teacher_x, teacher_w, None, beta, 1.0, 1.0, None, 1.0, None)[0].mean()

    return _baseline(mean)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction as Function

    return _baseline(Function.apply)


def _plain(draw: Sampler, shape: Shape) -> Arguments:
    labels = draw.integers(shape[:1], 0, max(shape[1], 1))
    return {"input": 2 * draw.normal(shape), "teacher": 2 * draw.normal(shape), "target": labels}


def _with_every_option(arguments: Arguments) -> Arguments:
    arguments["target"].view(-1)[:1] = 0
    options = {"divergence": "jsd", "beta": 0.25, "temperature": 2.0, "hard_weight": 0.25}
    return {**arguments, **options, "ignore_index": 1, "logit_scale": 0.7, "softcap": 3.0}


def _without_labels(arguments: Arguments) -> Arguments:
    del arguments["target"]
    return {**arguments, "divergence": "reverse_kl", "reduction": "none"}


def _heads(draw: Sampler, shape: Shape) -> Arguments:
    tokens, hidden, classes = shape
    teacher = linear.plain(draw, (tokens, 2 * hidden, classes))
    return linear.plain(draw, shape) | {f"teacher_{name}": teacher[name] for name in ("input", "linear_weight")}


def _chunked(draw: Sampler, shape: Shape) -> Arguments:
    return {**_heads(draw, shape), "memory_budget": linear.small_budget(draw, shape)}


def _chunked_with_every_option(draw: Sampler, shape: Shape) -> Arguments:
    return {**_with_every_option(_chunked(draw, shape)), "linear_bias": draw.normal(shape[2:]), "teacher_softcap": 4.0}


def _vocabulary(classes: int, divergence: str, max_counted: int = 0) -> Workload:
    return Workload(
        "kl",
        torch.bfloat16,
        lambda elements: (max(elements // classes, 2), classes),
        max_counted=max_counted,
        title=f"{classes} classes, {divergence}",
        real=(4096, classes),
        options=(("divergence", divergence),),
    )


def _qwen(title: str, divergence: str) -> Workload:
    return linear.head(title, 1024, 151936)._replace(case="kl", options=(("divergence", divergence),))


def _min_traffic(arguments: Arguments, trained: Sequence[str]) -> int:
    """Read every tensor, and write the gradients."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return sum(footprint(value) * (1 + (name in trained)) for name, value in tensors.items())


_OPTIONS: dict[str, list[Any]] = {
    # A case may have a beta, which the other divergences refuse.
    "divergence": ["jsd"],
    "temperature": [0.5, 2.0],
    "logit_scale": [-0.5, 1.5],
    "softcap": [1.5, 30.0],
}
_VOCABULARIES = [_vocabulary(32000, "kl", max_counted=1), _vocabulary(50257, "jsd")]

DISTILL_LOSS = Op(
    api.distill_loss,
    eager,
    fused=api.fused_distill_loss,
    module=DistillLoss,
    cases={
        "kl": Case((19, 101), _plain),
        "jsd, every option": Case((7, 67), lambda draw, shape: _with_every_option(_plain(draw, shape))),
        "reverse, unreduced": Case((7, 40), lambda draw, shape: _without_labels(_plain(draw, shape))),
        "tvd": Case((7, 40), lambda draw, shape: {**_plain(draw, shape), "divergence": "tvd"}),
    },
    workloads=_VOCABULARIES,
    min_traffic=lambda arguments: _min_traffic(arguments, ["input"]),
    shape_of=lambda arguments: (math.prod(arguments["input"].shape[:-1]), arguments["input"].shape[-1]),
    axes="tokens and classes",
    ranks=range(2, 3),
    labels=(("target", -(10**9)),),
    options=_OPTIONS,
    flops=lambda arguments: 30 * arguments["input"].numel(),
    goals=[Goal(workload.name, "torch.compile", 1.0, LARGE) for workload in _VOCABULARIES],
    traits=("softmax", "cancels"),
)

LINEAR_DISTILL_LOSS = Op(
    _linear_distill_loss,
    _linear_eager,
    cases={
        "kl": Case((19, 24, 101), _heads),
        "chunked": Case((19, 24, 101), _chunked),
        "chunked, every option": Case((19, 24, 101), _chunked_with_every_option),
    },
    workloads=[
        linear.GPT2._replace(case="kl", title="GPT-2, 768 from 1536"),
        linear.compared(_qwen(QWEN, "kl")),
        _qwen(QWEN_JSD, "jsd"),
    ],
    min_traffic=lambda arguments: _min_traffic(arguments, ["input", "linear_weight"]),
    axes="tokens, hidden size and classes",
    ranks=range(3, 4),
    elements=linear.LINEAR_CROSS_ENTROPY.elements,
    shape_of=linear.tokens_hidden_and_classes,
    few_rows=linear.LINEAR_CROSS_ENTROPY.few_rows,
    schedule=linear.describe_plan(_linear_distill_loss),
    differentiable=("linear_weight", "input"),
    labels=(("target", -(10**9)),),
    options=_OPTIONS,
    flops=lambda arguments: 10 * len(arguments["input"]) * arguments["linear_weight"].numel(),
    baselines={"TRL": _trl, "Liger": _liger},
    budgets=linear.BUDGETS,
    goals=[
        Goal(title, baseline, speedup, linear.FULL_SIZE, budget=budget)
        for title in (QWEN, QWEN_JSD)
        for baseline, speedup, budget in (("TRL", 1.0, None), ("Liger", 1.0, None), ("TRL", 1.7, linear.ROOMY))
    ],
    traits=("matmul", "softmax"),
)
