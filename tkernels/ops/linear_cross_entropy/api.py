from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tkernels.frames.linear_head import Limits, LinearHead
from tkernels.frames.linear_head.layer import parse_layer
from tkernels.frames.linear_head.state import Terms
from tkernels.frames.rows import Settings
from tkernels.frames.rows.batch import Batch
from tkernels.launcher.layout import Number
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY
from tkernels.ops.cross_entropy.options import Options, options_for
from tkernels.ops.token_stats.head import beside_a_loss
from tkernels.ops.token_stats.options import beside, names_beside

# No class count has a larger logarithm.
MOST_LOG_CLASSES = 44


def _slope_bound(heaviest: Tensor, largest_z: Number, options: Options) -> Tensor:
    return heaviest if options.z_loss is None else heaviest + 2 * options.z_loss * (largest_z + MOST_LOG_CLASSES)


def _terms(batch: Batch) -> Terms | None:
    """Smoothing takes one vector from each token's gradient, unless a cap or class weights make it differ by class."""
    z_loss, on_target, spread, _ = batch.options
    is_uneven = batch.weight is not None or batch.common.softcap is not None
    return None if spread is not None and is_uneven else Terms(z_loss, on_target, spread)


HEAD = LinearHead(CROSS_ENTROPY, _slope_bound, _terms, beside_a_loss)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
    stats: Sequence[str] = (),
) -> Any:
    """cross_entropy(input @ linear_weight.T + linear_bias, target), holding only some of the logits at a time.

    The other options are those of `cross_entropy`. Under autocast, the products run in its type.

    Args:
        input: Hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The head's weight, [classes, hidden]. It may be tied to an embedding, or frozen.
        target: Integer labels, [...].
        linear_bias: The head's bias, [classes].
        memory_budget: The bytes that the step may hold beside the gradients, 128 MiB by default. A larger one saves
            products. One that is too small gets the least that the op can work in.
        skip_ignored: Leave ignored tokens out of the products, at the price of waiting for the device once.
            It has no effect under torch.compile.
        stats: Names of the `TokenStats` to return too, without gradient, such as "argmax" and "entropy" for a log.
            They cost one more read of the logits, and no product.

    Returns:
        The loss in float32, or in float64 for a float64 input. With `stats`, the loss and a `TokenStats`.

    Example:
        >>> hidden, head = torch.zeros(2, 5, 16), torch.ones(4, 16)
        >>> tk.linear_cross_entropy(hidden, head, torch.zeros(2, 5, dtype=torch.long))
        tensor(1.3863)
    """
    settings = Settings(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = options_for(label_smoothing, z_loss, input, target)
    layer, limits = parse_layer(input, linear_weight, linear_bias), Limits(memory_budget, skip_ignored)
    names = names_beside(stats, target, linear_weight.shape[0])
    return beside(names, *HEAD.with_values(layer, target, weight, settings, options, limits, names=names))
