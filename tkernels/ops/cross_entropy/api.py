import torch
from torch import Tensor

from tkernels.ops.cross_entropy import bounded_loss_fn, loss_fn, reference
from tkernels.ops.cross_entropy.reference import CrossEntropyOptions, options_for
from tkernels.ops.cross_entropy.torch_backend import TorchBackend
from tkernels.templates.rows import RowLoss, RowOptions, RowSpec

CROSS_ENTROPY = RowLoss(
    RowSpec(
        "cross_entropy",
        CrossEntropyOptions,
        loss_fn.LOSS_FN,
        saved=3,
        reads_every_weight=lambda options: options.spread is not None,
        register_pressure=lambda options, _: "low" if options.z_loss is None and options.spread is None else "medium",
        bounded_loss_fn=bounded_loss_fn.LOSS_FN,
        takes_tiles=True,
    ),
    reference.terms,
    has_unweighted_term=lambda options: options.z_loss is not None,
    target_grads=reference.target_grads,
    torch_backend=TorchBackend(),
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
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
    """Softmax cross entropy: -weight[label] * log(softmax(z))[label] for each row.

    The logits are z = logit_scale * input, and then softcap * tanh(z / softcap).

    Args:
        input: Logits, with the classes on axis `dim`. They are read in place, whatever their layout.
        target: Integer labels, shaped as `input` without that axis, or class probabilities, shaped as `input`.
            A label outside the classes stops the step, with IndexError if checks are on. A class of probability 0 may
            have a logit of -inf.
        weight: One factor per class. They get no gradient.
        ignore_index: A label whose rows have no loss, no gradient and no share in the mean, or None.
            Such rows may hold anything, NaN too.
        reduction: "none", "sum" or "mean". The mean divides by the summed weights of the labels that count,
            or by the number of rows of probabilities, and is 0 if that is 0.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over the classes.
        logit_scale: A factor on the logits, such as one over a temperature.
        softcap: A bound on the size of the logits, or None.
        z_loss: Each row that counts adds z_loss * logsumexp(z)^2, unweighted. The mean divides this term by
            the number of those rows, so scaling `weight` changes nothing.
        dim: The class axis. A 1-d input is a single row.
        normalizer: A number or 0-d tensor that replaces the mean's divisors, for gradient accumulation.
        inplace: Let the backward write the gradient over `input`, which saves that much memory. Autograd raises
            if anything needs `input` after that. A leaf loses its values too. It has no effect under
            torch.compile, torch.func, checkpointing or other saved-tensor hooks, or on an expanded input.

    Returns:
        The loss in float32, or in float64 for a float64 input.

    Example:
        >>> tk.cross_entropy(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor(1.3863)
    """
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    batch = CROSS_ENTROPY.batch(
        input, target, weight, dim, row_options, options_for(label_smoothing, z_loss, input, target)
    )
    return CROSS_ENTROPY(batch, inplace)


@torch.no_grad()
def fused_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
    grad_output: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and its gradient for `input` times `grad_output`. With `inplace`, that overwrites `input`.

    Example:
        >>> tk.fused.cross_entropy(torch.zeros(1, 2), torch.tensor([1]))
        (tensor(0.6931), tensor([[ 0.5000, -0.5000]]))
    """
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    batch = CROSS_ENTROPY.batch(
        input, target, weight, dim, row_options, options_for(label_smoothing, z_loss, input, target)
    )
    return CROSS_ENTROPY.fused(batch, grad_output, inplace)
