"""The contract tests and the benchmark go back through one value: here log_prob less any entropy and logsumexp."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog import linear_cross_entropy as linear
from tkernels.catalog.spec import LARGE, Arguments, Case, Goal, Op, Sampler, Shape, Workload, standing_for
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.ops.token_stats import api
from tkernels.records import TokenStats

# TRL's own.
CLASSES_IN_A_CHUNK = 8192
FROZEN = f"{linear.LLAMA}, frozen head"


def _combined(found: TokenStats) -> Tensor:
    value = found.log_prob
    assert value is not None
    for other in (found.entropy, found.logsumexp):
        value = value if other is None else value - (other if other.ndim == value.ndim else other[..., None])
    return value


def _as_one_value(public: Callable[..., TokenStats]) -> Callable[..., Tensor]:
    @functools.wraps(public)
    def one_value(**arguments: Any) -> Tensor:
        return _combined(public(**arguments))

    return standing_for(public)(one_value)


def eager(
    input: Tensor,
    target: Tensor,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    z = input.to(acc_dtype(input.dtype))
    z = z if logit_scale == 1 else z * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    z = z if temperature == 1 else z / temperature
    labels = target.long() if target.ndim == input.ndim else target.long()[..., None]
    counts = labels != (-100 if ignore_index is None else ignore_index)
    log_p = z.log_softmax(-1)
    value = log_p.gather(-1, labels * counts) * counts
    if "entropy" in stats:
        value = value + (log_p.exp() * log_p).sum(-1, keepdim=True) * counts.any(-1, keepdim=True)
    if "logsumexp" in stats:
        value = value - z.logsumexp(-1, keepdim=True) * counts.any(-1, keepdim=True)
    return value.reshape(target.shape)


def _linear_eager(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    **options: Any,
) -> Tensor:
    return eager(torch.nn.functional.linear(input, linear_weight, linear_bias), target, **options)


def _trl() -> Callable[..., Any]:
    """Its Triton kernel, which its trainers take on a GPU."""
    from trl.kernels import selective_log_softmax_and_entropy

    def function(input: Tensor, target: Tensor, stats: Sequence[str] = ()) -> Tensor:
        log_prob, entropy = selective_log_softmax_and_entropy(input, target)
        return _combined(TokenStats(log_prob, entropy if stats else None))

    return function


def _linear_trl() -> Callable[..., Any]:
    from trl.trainer.utils import _ChunkedLogProbFunction as Function

    def function(input: Tensor, linear_weight: Tensor, target: Tensor) -> Any:
        return Function.apply(input, linear_weight, None, target, 1.0, CLASSES_IN_A_CHUNK, None, 1.0, ())[0]

    return function


def _linear_liger() -> Callable[..., Any]:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Fused

    def function(input: Tensor, linear_weight: Tensor, target: Tensor) -> Any:
        return -Fused.apply(input, linear_weight, target, None, None, -100, 0.0, 0.0, "none")[0]

    return function


def _plain(draw: Sampler, shape: Shape) -> Arguments:
    return {"input": 2 * draw.normal(shape), "target": draw.integers(shape[:1], 0, max(shape[1], 1))}


def _with_every_option(arguments: Arguments) -> Arguments:
    arguments["target"].view(-1)[:1] = 0
    options = {"ignore_index": 1, "logit_scale": 0.7, "softcap": 3.0, "temperature": 0.8}
    return {**arguments, "stats": TokenStats._fields, **options}


def _with_several_labels(arguments: Arguments, draw: Sampler, classes: int) -> Arguments:
    """Among so few classes, some repeat."""
    labels = draw.integers((len(arguments["input"]), 6), 0, min(max(classes, 1), 9))
    labels[:, 0] = arguments["target"]
    return {**arguments, "target": labels, "stats": ("entropy",), "ignore_index": 1}


def _chunked(draw: Sampler, shape: Shape) -> Arguments:
    budget = linear.small_budget(draw, shape)
    return {**linear.plain(draw, shape), "memory_budget": budget, "linear_bias": draw.normal(shape[2:])}


def _vocabulary(classes: int, stats: tuple[str, ...] = (), max_counted: int = 0) -> Workload:
    return Workload(
        "log-probabilities",
        torch.bfloat16,
        lambda elements: (max(2 * elements // classes, 2), classes),
        max_counted=max_counted,
        title=f"{classes} classes, entropy" if stats else f"{classes} classes",
        real=(8192, classes),
        options=(("stats", stats),) if stats else (),
    )


_OPTIONS = {"logit_scale": [-0.5, 1.5], "softcap": [1.5, 30.0], "temperature": [0.5, 2.0]}
_VOCABULARIES = [
    _vocabulary(32000, max_counted=1),
    _vocabulary(128256, ("entropy",)),
    _vocabulary(50257, ("entropy",)),
]

TOKEN_STATS = Op(
    _as_one_value(api.token_stats),
    eager,
    cases={
        "log-probabilities": Case((19, 101), _plain),
        "every option": Case((7, 67), lambda draw, shape: _with_every_option(_plain(draw, shape))),
        "several labels": Case((7, 40), lambda draw, shape: _with_several_labels(_plain(draw, shape), draw, shape[1])),
    },
    workloads=_VOCABULARIES,
    min_traffic=lambda arguments: 2 * footprint(arguments["input"]) + 2 * footprint(arguments["target"]),
    shape_of=lambda arguments: (math.prod(arguments["input"].shape[:-1]), arguments["input"].shape[-1]),
    axes="tokens and classes",
    ranks=range(2, 3),
    labels=(("target", -(10**9)),),
    options=_OPTIONS,
    flops=lambda arguments: 6 * arguments["input"].numel(),
    baselines={"TRL": _trl},
    goals=[Goal(workload.name, "copy", 0.9, LARGE, "forward") for workload in _VOCABULARIES],
    traits=("per token", "softmax"),
)

LINEAR_TOKEN_STATS = Op(
    _as_one_value(api.linear_token_stats),
    _linear_eager,
    cases={
        "log-probabilities": Case((19, 24, 101), linear.plain),
        "chunked, every option": Case(
            (19, 24, 101),
            lambda draw, shape: {**_with_every_option(_chunked(draw, shape)), "logits_dtype": torch.float32},
        ),
    },
    workloads=[
        linear.GPT2._replace(case="log-probabilities"),
        linear.compared(linear.head(linear.LLAMA, linear.HIDDEN, linear.CLASSES))._replace(case="log-probabilities"),
        linear.head(FROZEN, linear.HIDDEN, linear.CLASSES)._replace(
            case="log-probabilities", frozen=("linear_weight",)
        ),
    ],
    min_traffic=linear.min_traffic,
    axes="tokens, hidden size and classes",
    ranks=range(3, 4),
    elements=linear.LINEAR_CROSS_ENTROPY.elements,
    shape_of=linear.tokens_hidden_and_classes,
    few_rows=linear.LINEAR_CROSS_ENTROPY.few_rows,
    schedule=linear.describe_plan(api.linear_token_stats),
    differentiable=("linear_weight", "input"),
    labels=(("target", -(10**9)),),
    options=_OPTIONS,
    flops=linear.LINEAR_CROSS_ENTROPY.flops,
    baselines={"TRL": _linear_trl, "Liger": _linear_liger},
    budgets=linear.BUDGETS,
    goals=[Goal(FROZEN, "TRL", 1.25, linear.FULL_SIZE)],
    traits=("matmul", "per token", "softmax"),
)
