from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.frames.linear_head import Limits
from tkernels.frames.linear_head.layer import parse_layer, require_classes
from tkernels.frames.rows.batch import Common, Settings, parse_settings
from tkernels.host import arguments, labels
from tkernels.ops.token_stats import head, operators
from tkernels.ops.token_stats.options import (
    TokenStats,
    named,
    options_for,
    parse_temperature,
    parse_used_in_loss,
    require_target,
    tempered,
    wanted_names,
)


def token_stats(
    input: Tensor,
    target: Tensor | None = None,
    *,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    inplace: bool = False,
) -> TokenStats:
    """Log-probabilities, entropy and other statistics of p = softmax(z) for each token, from one pass.

    The logits z are as in `cross_entropy`, and then divided by `temperature`. `log_prob`, `entropy` and `logsumexp`
    are differentiable, and one that the loss does not use costs nothing in the backward. A class whose logit is -inf
    has p = 0, and adds nothing to the entropy or the gradient. A row of only -inf gives NaN.

    Args:
        input: Logits, [..., classes]. They are read in place, whatever their layout.
        target: Integer labels, [...], or [..., K] for up to 1024 labels a token, which may repeat. Or None.
            A label outside the classes stops the step, with IndexError if checks are on.
        stats: The names of the other fields of `TokenStats` that are wanted. `argmax` takes at most 2^24 classes.
        ignore_index: A label whose `log_prob` is 0, or None. A token with no other label is never read, has no
            gradient, and gives 0 in every field, and -1 in `argmax`.
        inplace: Let the backward write the gradient over `input`, as in `cross_entropy`.

    Returns:
        A `TokenStats`, in float32, or in float64 for a float64 input.

    Example:
        >>> found = tk.token_stats(torch.zeros(2, 4), torch.tensor([0, -100]), stats=["entropy"])
        >>> found.log_prob, found.entropy
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    arguments.require_tensor("input", input, arguments.FLOATS)
    dim = labels.parse_class_axis(input, -1)
    labels.require_classes(input, dim)
    require_target(target, input, ignore_index)
    common = parse_common(Settings(ignore_index, "none", None, logit_scale, softcap), temperature, input, dim)
    names = wanted_names(stats, target, input.shape[-1])
    target = None if target is None else labels.checked_labels(target, input.shape[-1], common.ignore_index)
    return named(names, operators.stats_of(input, target, common, options_for(names), inplace))


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    used_in_loss: Sequence[str] | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> TokenStats:
    """token_stats(input @ linear_weight.T + linear_bias, target), holding only some of the logits at a time.

    The other options are those of `token_stats` and `linear_cross_entropy`. Under autocast, the products run in its
    type.

    Args:
        input: Hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The head's weight, [classes, hidden].
        used_in_loss: Which of "log_prob", "entropy" and "logsumexp" will get a gradient. Saying so saves up to a
            product, whether the entropy is only logged or is in the loss. It chooses only the schedule: the other
            fields stay differentiable, at the price of up to two products.
        logits_dtype: torch.float32 has a 16-bit product write float32 logits. Rounded to bfloat16, a logit near 20
            moves a log-probability by about 0.03, which the ratios of RL notice. None keeps the product's type.

    Example:
        >>> hidden, head = torch.zeros(3, 16), torch.ones(4, 16)
        >>> tk.linear_token_stats(hidden, head, torch.tensor([0, 1, 3])).log_prob
        tensor([-1.3863, -1.3863, -1.3863])
    """
    layer = parse_layer(input, linear_weight, linear_bias)
    require_classes(layer)
    require_target(target, input, ignore_index)
    common = parse_common(Settings(ignore_index, "none", None, logit_scale, softcap), temperature, input, 1)
    classes, wide = linear_weight.shape[0], parse_logits_dtype(logits_dtype, layer.dtype)
    names = wanted_names(stats, target, classes)
    target = None if target is None else labels.checked_labels(target, classes, common.ignore_index)
    limits, expected = Limits(memory_budget, skip_ignored), parse_used_in_loss(used_in_loss, names)
    return named(names, head.stats_of(layer, target, common, options_for(names), wide, limits, expected))


def parse_common(settings: Settings, temperature: float, input: Tensor, dim: int) -> Common:
    return tempered(parse_settings(settings, input, dim)[1], parse_temperature(temperature, input))


def parse_logits_dtype(logits_dtype: torch.dtype | None, dtype: torch.dtype) -> bool:
    """Whether it is wide."""
    if logits_dtype not in (None, dtype, torch.float32):
        raise ValueError(f"logits_dtype must be None, torch.float32 or the products' type, {dtype}; got {logits_dtype}")
    return logits_dtype == torch.float32
