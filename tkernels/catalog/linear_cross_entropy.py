import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._settings import configure
from tkernels.catalog import cross_entropy as unfused
from tkernels.catalog.spec import Arguments, Case, Goal, Op, Sampler, Shape, Workload
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.nn import LinearCrossEntropyLoss
from tkernels.ops.cross_entropy.linear import linear_cross_entropy
from tkernels.templates.linear_head import plan
from tkernels.templates.linear_head.template import planning

HIDDEN, CLASSES = 4096, 128256
BARE, LLAMA = "bare matmuls", "Llama 3 8B"
# In elements. It cuts the cases' own shapes into a few tiles each way.
SMALL_BUDGET = 1024
# With that much, no head of the goals builds a logit twice.
ROOMY = "2 GiB"
BUDGETS = {"32 MiB": 2**25, "512 MiB": 2**29, "1 GiB": 2**30, ROOMY: 2**31}
FULL_SIZE = range(4096 * CLASSES, 2**63)


def eager(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    memory_budget: int | None = None,
    **options: Any,
) -> Tensor:
    logits = torch.nn.functional.linear(input, linear_weight, linear_bias).to(acc_dtype(input.dtype))
    return unfused.eager(logits, target, None if weight is None else weight.to(logits.dtype), dim=-1, **options)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Fused

    def function(input: Tensor, linear_weight: Tensor, target: Tensor, softcap: float | None = None) -> Any:
        return Fused.apply(input, linear_weight, target, None, None, -100, 0.0, 0.0, "mean", softcap)[0]

    return function


def _torch_chunked() -> Callable[..., Any]:
    from torch.nn import LinearCrossEntropyOptions

    return functools.partial(torch.nn.functional.linear_cross_entropy, options=LinearCrossEntropyOptions())


def _bare() -> Callable[..., Any]:
    return lambda input, linear_weight, **others: torch.nn.functional.linear(input, linear_weight)


def plain(draw: Sampler, shape: Shape) -> Arguments:
    tokens, hidden, classes = shape
    return {
        "input": draw.normal((tokens, hidden)),
        "linear_weight": draw.normal((classes, hidden)) * 2 / max(hidden, 1) ** 0.5,
        "target": draw.integers((tokens,), 0, max(classes, 1)),
    }


def small_budget(draw: Sampler, shape: Shape) -> int:
    """One that cuts the logits into several tiles. A fixed one would cut a real shape into millions."""
    tokens, hidden, classes = shape
    return max(SMALL_BUDGET, max(tokens, hidden) * classes // 32) * draw.dtype.itemsize


def _chunked(draw: Sampler, shape: Shape) -> Arguments:
    return {**plain(draw, shape), "memory_budget": small_budget(draw, shape)}


def _every_option(draw: Sampler, shape: Shape) -> Arguments:
    arguments = unfused.with_every_option(_chunked(draw, shape), draw, shape[2])
    return {**arguments, "linear_bias": draw.normal(shape[2:])}


def head(model: str, hidden: int, classes: int) -> Workload:
    def shape(elements: int) -> Shape:
        return min(max(elements // 4096, 4096), 32768), hidden, classes

    return Workload("mean", torch.bfloat16, shape, max_counted=0, title=model, real=(16384, hidden, classes))


def compared(workload: Workload) -> Workload:
    """At a batch that a chunking baseline cuts too fine, and at one that suits it."""
    return workload._replace(compared=tuple((tokens, *workload.shape(0)[1:]) for tokens in (4096, 16384)))


GPT2 = head("GPT-2", 768, 50257)._replace(shape=lambda elements: (8192, 768, 50257), max_counted=1)


def describe_plan(function: Callable[..., Any]) -> Callable[[Arguments, Sequence[str]], str]:
    """An `Op.schedule`, which asks the op itself on meta tensors."""

    def describe(arguments: Arguments, trained: Sequence[str]) -> str:
        given = {
            name: torch.empty_like(x, device="meta").requires_grad_(name in trained) if isinstance(x, Tensor) else x
            for name, x in arguments.items()
        }
        with configure(backend="triton", check=False), planning() as plans:
            function(**given)
        return plan.describe(*plans[0])

    return describe


def tokens_hidden_and_classes(arguments: Arguments) -> Shape:
    return math.prod(arguments["input"].shape[:-1]), *reversed(arguments["linear_weight"].shape)


def min_traffic(arguments: Arguments) -> int:
    """Read the layer and the labels, and write the gradients. No logit has to reach memory."""
    return 2 * (footprint(arguments["input"]) + footprint(arguments["linear_weight"])) + footprint(arguments["target"])


LINEAR_CROSS_ENTROPY = Op(
    linear_cross_entropy,
    eager,
    module=LinearCrossEntropyLoss,
    cases={
        "mean": Case((19, 24, 101), plain),
        "chunked, every option": Case((19, 24, 101), _every_option),
        "chunked, summed": Case((19, 72, 101), lambda draw, shape: {**_chunked(draw, shape), "reduction": "sum"}),
        "chunked, unreduced": Case((19, 24, 101), lambda draw, shape: {**_chunked(draw, shape), "reduction": "none"}),
    },
    workloads=[
        GPT2,
        compared(head(LLAMA, HIDDEN, CLASSES)),
        compared(head(f"{LLAMA}, frozen head", HIDDEN, CLASSES))._replace(frozen=("linear_weight",)),
        head("Qwen 3 0.6B", 1024, 151936),
        head("Gemma 2 9B", 3584, 256000)._replace(options=(("softcap", 30.0),)),
    ],
    min_traffic=min_traffic,
    axes="tokens, hidden size and classes",
    ranks=range(3, 4),
    elements=lambda shape: shape[0] * shape[2],
    shape_of=tokens_hidden_and_classes,
    few_rows=lambda shape: (min(shape[0], 2), min(shape[1], 4), shape[2]),
    schedule=describe_plan(linear_cross_entropy),
    differentiable=("linear_weight", "input"),
    labels=(("target", -(10**9)),),
    options=unfused.CROSS_ENTROPY.options,
    flops=lambda arguments: 6 * len(arguments["input"]) * arguments["linear_weight"].numel(),
    baselines={"Liger": _liger, "torch op": _torch_chunked, BARE: _bare},
    budgets=BUDGETS,
    unchecked=(BARE,),
    goals=[
        Goal(LLAMA, BARE, 1 / 1.3, FULL_SIZE),
        Goal(LLAMA, BARE, 1 / 1.08, FULL_SIZE, budget=ROOMY),
        # At more tokens the default takes half a matmul more than Liger, and is not expected to keep up.
        Goal(LLAMA, "Liger", 2.0, FULL_SIZE[:1]),
        Goal(LLAMA, "Liger", 1.0, FULL_SIZE, budget=ROOMY),
        Goal(LLAMA, "torch op", 1.0, FULL_SIZE),
    ],
    traits=("matmul", "softmax"),
)
