import math

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments, labels
from tkernels.host.arguments import acc_dtype
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.labels import classify, weights_of
from tkernels.host.reduction import parse_normalizer, parse_reduction, reduce
from tkernels.ops.nll import operators
from tkernels.ops.nll.operators import Batch, NLLOptions, probability_floors


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    log_input: bool = True,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """Negative log-likelihood: -weight[label] * input[label] for each row.

    Only the label's entry is read, so -inf or NaN in another class does no harm.

    Args:
        input: Log-probabilities, with the classes on axis `dim`.
        target: Integer labels, shaped as `input` without that axis. A label outside the classes stops the step,
            with IndexError if checks are on.
        weight: One factor per class. They get no gradient.
        ignore_index: A label whose rows have no loss, no gradient and no share in the mean, or None.
        reduction: "none", "sum" or "mean". The mean divides by the summed weights of the rows that count,
            and is 0 if that is 0.
        log_input: False if `input` holds probabilities p. The loss is then -log(max(p, 1e-7)), and its gradient
            -1 / max(p, 1e-10). In float16 both floors are 6.104e-5.
        dim: The class axis. A 1-d input is a single row.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 for a float64 input.

    Example:
        >>> tk.nll_loss(torch.tensor([[-0.5, -1.0], [-2.0, -0.25]]), torch.tensor([0, 1]))
        tensor(0.3750)
    """
    batch = _parse(input, target, weight, ignore_index, reduction, log_input, dim, normalizer)
    if not uses_kernels(input):
        return _reference(batch)
    return operators.LOSS(batch)


@torch.no_grad()
def fused_nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    log_input: bool = True,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`nll_loss` and its gradient times `grad_output`.

    Example:
        >>> tk.fused.nll_loss(torch.tensor([[-0.5, -1.0]]), torch.tensor([1]))
        (tensor(1.), tensor([[ 0., -1.]]))
    """
    batch = _parse(input, target, weight, ignore_index, reduction, log_input, dim, normalizer)
    grad_tensor, scale = split_grad_output(
        grad_output, input, target.shape if batch.options.reduction == "none" else ()
    )
    if not uses_kernels(input):
        return value_and_gradient(lambda x: _reference(batch._replace(input=x)), input, grad_tensor, scale)
    return operators.fused(batch, grad_tensor, scale)


def _parse(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int | None,
    reduction: str,
    log_input: bool,
    dim: int,
    normalizer: float | Tensor | None,
) -> operators.Batch:
    arguments.require_tensor("input", input, arguments.FLOATS)
    arguments.require_tensor("target", target, arguments.INTEGERS, input)
    dim = labels.parse_class_axis(input, dim)
    labels.require_label_shape(target, input, dim)
    labels.require_classes(input, dim)
    labels.require_class_weights(weight, input.shape[dim], input)
    ignore_index = labels.parse_ignore_index(ignore_index)
    reduction = parse_reduction(reduction)
    divisor = parse_normalizer(normalizer, reduction, input)
    options = NLLOptions(dim, ignore_index, arguments.flag("log_input", log_input), reduction)
    return operators.Batch(
        input, labels.checked_labels(target, input.shape[dim], ignore_index), weight, divisor, options
    )


def _reference(batch: Batch) -> Tensor:
    input, target, weight, divisor, options = batch
    dtype = acc_dtype(input.dtype)
    dim = options.dim
    counts, _ = classify(target, input.shape[dim], options.ignore_index)
    label = torch.where(counts, target.long(), 0)
    likelihood = torch.where(counts, input.gather(dim, label.unsqueeze(dim)).squeeze(dim).to(dtype), 1.0)
    if not options.log_input:
        likelihood = _floored_log(likelihood, *probability_floors(input.dtype))
    row_weight = counts.to(dtype) if weight is None else torch.where(counts, weights_of(label, weight.to(dtype)), 0.0)
    losses = torch.where(counts, -row_weight * likelihood, 0.0)
    return reduce(losses, options.reduction, divisor, row_weight.sum())


def _floored_log(probability: Tensor, loss_floor: float, grad_floor: float) -> Tensor:
    """log(max(p, loss_floor)), with a gradient of 1 / max(p, grad_floor) that does not vanish under the floors."""
    raised = torch.where(probability < grad_floor, grad_floor + (probability - probability.detach()), probability)
    log = raised.log()
    return torch.where(probability < loss_floor, math.log(loss_floor) + (log - log.detach()), log)
