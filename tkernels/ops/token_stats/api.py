from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.host.values import reject
from tkernels.ops.token_stats import operators
from tkernels.ops.token_stats.options import (
    named,
    options_for,
    parse_temperature,
    parse_used_in_loss,
    require_target,
    tempered,
    wanted_names,
)
from tkernels.records import TokenStats
from tkernels.templates.linear_head import Limits
from tkernels.templates.linear_head.layer import parse_layer, parse_logits_dtype, require_classes
from tkernels.templates.rows.batch import ParsedRowOptions, RowOptions, parse_row_options


def token_stats(
    input: Tensor,
    target: Tensor | None = None,
    *,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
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
        temperature: A positive number, or a tensor that broadcasts to the tokens. It gets no gradient.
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
    common = parse_common(RowOptions(ignore_index, "none", None, logit_scale, softcap), temperature, input, target, dim)
    names = wanted_names(stats, target, input.shape[-1])
    target = None if target is None else labels.checked_labels(target, input.shape[-1], common.ignore_index)
    return named(names, operators.of_logits(input, target, common, options_for(names), inplace))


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
    temperature: float | Tensor = 1.0,
    used_in_loss: Sequence[str] | None = None,
    logits_dtype: torch.dtype | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> TokenStats:
    """token_stats(input @ linear_weight.T + linear_bias, target), holding only some of the logits at a time.

    The other options are those of `token_stats` and `linear_cross_entropy`. Under autocast, the matmuls run in its
    type.

    Args:
        input: Hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The head's weight, [classes, hidden].
        used_in_loss: Which of "log_prob", "entropy" and "logsumexp" will get a gradient. Saying so saves up to a
            matmul, whether the entropy is only logged or is in the loss. It chooses only the schedule: the other
            fields stay differentiable, at the price of up to two matmuls.
        logits_dtype: torch.float32 has a 16-bit matmul write float32 logits. Rounded to bfloat16, a logit near 20
            moves a log-probability by about 0.03, which the ratios of RL notice. None keeps the matmul's type.

    Example:
        >>> hidden, head = torch.zeros(3, 16), torch.ones(4, 16)
        >>> tk.linear_token_stats(hidden, head, torch.tensor([0, 1, 3])).log_prob
        tensor([-1.3863, -1.3863, -1.3863])
    """
    layer = parse_layer(input, linear_weight, linear_bias)
    require_classes(layer)
    require_target(target, input, ignore_index)
    common = parse_common(RowOptions(ignore_index, "none", None, logit_scale, softcap), temperature, input, target, 1)
    classes = linear_weight.shape[0]
    fp32_logits = parse_logits_dtype(logits_dtype, layer.dtype)
    names = wanted_names(stats, target, classes)
    target = None if target is None else labels.checked_labels(target, classes, common.ignore_index)
    limits = Limits(memory_budget, skip_ignored)
    expected = parse_used_in_loss(used_in_loss, names)
    return named(names, operators.of_head(layer, target, common, options_for(names), fp32_logits, limits, expected))


def parse_common(
    row_options: RowOptions, temperature: float | Tensor, input: Tensor, target: Tensor | None, dim: int
) -> ParsedRowOptions:
    _, common = parse_row_options(row_options, input, dim)
    if not isinstance(temperature, Tensor):
        return tempered(common, parse_temperature(temperature, input))
    tokens = input.shape[:-1]
    arguments.require_tensor("temperature", temperature, arguments.FLOATS, input if temperature.ndim else None)
    arguments.require_constant("temperature", temperature)
    arguments.require_broadcast("temperature", temperature, tokens, "the tokens'")
    each = arguments.on_device_of(input, "temperature", temperature.detach()).to(arguments.acc_dtype(input.dtype))
    each = each.expand(tokens)
    if target is not None and common.ignore_index is not None:
        counts = target.long() != common.ignore_index
        each = torch.where(counts.any(-1) if target.ndim == input.ndim else counts, each, 1.0)
    each = reject(each, ~((each > 0) & each.isfinite()), "ValueError", "temperature", "it must be positive and finite")
    return tempered(common, each.contiguous().reciprocal())
