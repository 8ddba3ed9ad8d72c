from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.launcher.layout import Number
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY
from tkernels.ops.cross_entropy.reference import CrossEntropyOptions, options_for
from tkernels.ops.token_stats.operators import beside_a_loss
from tkernels.ops.token_stats.options import beside, names_beside
from tkernels.templates.linear_head import Limits, LinearHead, Request
from tkernels.templates.linear_head.layer import parse_layer, parse_logits_dtype
from tkernels.templates.linear_head.state import Terms
from tkernels.templates.rows import RowOptions
from tkernels.templates.rows.batch import Batch

# No class count has a larger logarithm.
MAX_LOG_CLASSES = 44


def _grad_bound(max_class_weight: Tensor, largest_z: Number, options: CrossEntropyOptions) -> Tensor:
    return (
        max_class_weight
        if options.z_loss is None
        else max_class_weight + 2 * options.z_loss * (largest_z + MAX_LOG_CLASSES)
    )


def _terms(batch: Batch) -> Terms | None:
    """Smoothing takes one vector from each token's gradient, unless a cap or class weights make it differ by class."""
    z_loss, on_target, spread, _ = batch.options
    is_uneven = batch.weight is not None or batch.common.softcap is not None
    return None if spread is not None and is_uneven else Terms(z_loss, on_target, spread)


HEAD = LinearHead(CROSS_ENTROPY, _grad_bound, _terms, beside_a_loss)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
    stats: Sequence[str] = (),
) -> Any:
    """cross_entropy(input @ linear_weight.T + linear_bias, target), holding only some of the logits at a time.

    The other options are those of `cross_entropy`. Under autocast, the matmuls run in its type.

    Args:
        input: Hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The head's weight, [classes, hidden]. It may be tied to an embedding, or frozen.
        target: Integer labels, [...].
        linear_bias: The head's bias, [classes].
        token_weight: A factor on each token's whole loss, in the target's shape. It gets no gradient, and a mean
            divides as it does without it. To leave out a token whatever it holds, use `ignore_index`.
        logits_dtype: torch.float32 has a 16-bit matmul write float32 logits. That matters under a large
            `logit_scale`, which multiplies their rounding too. None keeps the matmul's type.
        memory_budget: The bytes that the step may hold beside the gradients, 128 MiB by default. A larger one saves
            matmuls. One that is too small gets the least that the op can work in.
        skip_ignored: Leave ignored tokens out of the matmuls, at the price of waiting for the device once.
            It has no effect under torch.compile.
        stats: Names of the `TokenStats` to return too, without gradient, such as "argmax" and "entropy" for a log.
            They cost one more read of the logits, and no matmul.

    Returns:
        The loss in float32, or in float64 for a float64 input. With `stats`, the loss and a `TokenStats`.

    Example:
        >>> hidden, head = torch.zeros(2, 5, 16), torch.ones(4, 16)
        >>> tk.linear_cross_entropy(hidden, head, torch.zeros(2, 5, dtype=torch.long))
        tensor(1.3863)
    """
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = options_for(label_smoothing, z_loss, input, target)
    layer = parse_layer(input, linear_weight, linear_bias)
    names = names_beside(stats, target, linear_weight.shape[0])
    request = Request(parse_logits_dtype(logits_dtype, layer.dtype), names=names, token_weight=token_weight)
    limits = Limits(memory_budget, skip_ignored)
    return beside(names, *HEAD(layer, target, weight, row_options, options, limits, request))
