import torch
import torch.distributed as dist
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.host import arguments, labels
from tkernels.host.values import reject
from tkernels.ops.cross_entropy import operators, sharding
from tkernels.ops.cross_entropy.api import may_overwrite
from tkernels.ops.cross_entropy.options import Options, balanced, has_two_means
from tkernels.ops.cross_entropy.parsing import Settings, parse
from tkernels.ops.linear_cross_entropy import planner
from tkernels.ops.linear_cross_entropy.api import parse_layer, run


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    class_offset: int,
    group: "dist.ProcessGroup | None" = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """`tkernels.cross_entropy` over the logits of all ranks. It takes two collectives, and its backward none.

    Args:
        input: This rank's slice of the logits, along `dim`.
        target: Global integer labels. One that no rank owns is a bad label on every rank, as all are if slices overlap.
        class_offset: The label of this rank's first class.
        group: The ranks that share the classes. By default, all.
        weight: This rank's slice of the class weights.
    """
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("target", target, arguments.INTEGERS, input)
    dim = labels.parse_class_axis(input, dim)
    labels.require_label_shape(target, input, dim)
    labels.require_class_weights(weight, input.shape[dim], input)
    settings = Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, normalizer)
    census, weight, divisor_tensor, options = _meet(
        input, target, weight, input.shape[dim], dim, class_offset, group, settings
    )
    keep = input.requires_grad and torch.is_grad_enabled()
    return operators.LOSS(input, census.labels, weight, divisor_tensor, keep, may_overwrite(input, inplace), options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    class_offset: int,
    group: "dist.ProcessGroup | None" = None,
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
) -> Tensor:
    """`tkernels.linear_cross_entropy` over the heads of all ranks. Each gets the whole gradient of `input`.

    The forward takes one collective, and one more for each chunk. The backward takes one, for `input`.

    Args:
        linear_weight: This rank's rows of the head. `linear_bias` and `weight` are sliced alike.
        target: Global integer labels. One that no rank owns is a bad label on every rank, as all are if slices overlap.
        class_offset: The label of this rank's first class.
        group: The ranks that share the classes. By default, all.
        memory_budget: Bytes for each rank. Chunks must suit the widest slice, so giving a budget makes the host
            wait once to learn that width, and breaks a compiled graph there.
    """
    layer = parse_layer(input, linear_weight, linear_bias, target, weight)
    classes, hidden = linear_weight.shape
    settings = Settings(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, normalizer)
    census, weight, divisor_tensor, options = _meet(input, target, weight, classes, 1, class_offset, group, settings)
    widest = classes if memory_budget is None else int(census.classes.max())
    most_rows = planner.rows_within(memory_budget, hidden, widest, layer.input.dtype.itemsize)
    heaviest = None if weight is None else census.heaviest
    return run(layer, census.labels, weight, heaviest, divisor_tensor, most_rows, skip_ignored, options)


def _meet(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    classes: int,
    dim: int,
    class_offset: int,
    group: "dist.ProcessGroup | None",
    settings: Settings,
) -> tuple[sharding.Census, Tensor | None, Tensor | None, Options]:
    """Take the census, and give the class weights, the divisor and the options that go with its labels."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("tkernels.distributed needs torch.distributed.init_process_group to have been called")
    ranks = dist.group.WORLD if group is None else group
    if not isinstance(ranks, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank belongs to, or None; got {group!r}")
    class_offset = arguments.integer("class_offset", class_offset)
    ignore_index = labels.parse_ignore_index(settings.ignore_index)
    census = sharding.take_census(target, weight, class_offset, classes, ignore_index, ranks.group_name)
    divisor_tensor, options = parse(settings, input, dim, census.classes.sum())
    if checks_values(target):
        rule = f"a label is one of some rank's classes, which must not overlap, or is ignore_index={ignore_index}"
        checked = reject(target, census.labels == sharding.BAD, "IndexError", "target", rule)
        census = census._replace(labels=torch.where(census.labels == sharding.BAD, checked.long(), census.labels))
    if options.divisor is None and divisor_tensor is None:
        divisor_tensor = census.counted
        if weight is not None and has_two_means(weight, options):
            divisors = torch.stack([census.counted, (census.labels >= 0).sum()])
            weight, divisor_tensor = balanced(weight, divisors)
            census = census._replace(heaviest=balanced(census.heaviest, divisors)[0])
            weight = weight.to(arguments.wide(input.dtype))
    return census, weight, divisor_tensor, options._replace(ignore_index=sharding.IGNORED, group=ranks.group_name)
