"""Put the patch on a model, and take it off."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, NoReturn

from torch import nn
from transformers import PreTrainedModel

import tkernels as tk
from tkernels.integrations import detr
from tkernels.integrations.transformers.forwards import HeadForward, ModelForward, stop_watching, watch_backbone
from tkernels.integrations.transformers.head import check_forward, check_weight, linear_of, plain_head
from tkernels.integrations.transformers.override import override_of
from tkernels.integrations.transformers.spec import HeadSpec, learn_spec
from tkernels.integrations.transformers.step import Options

_NOT_THE_MODEL = "patch works in place and returns no model: write `patch(model)`, not `model = patch(model)`"


@dataclass(frozen=True)
class Fusion:
    """What `patch` fused: z = scale * (hidden @ weight.T + bias), and then softcap * tanh(z / softcap)."""

    scale: float
    softcap: float | None
    bias: bool

    # Hidden from type checkers, which then report these mistakes sooner.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"'Fusion' object has no attribute {name!r}. {_NOT_THE_MODEL}")

        def __call__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(f"'Fusion' object is not callable. {_NOT_THE_MODEL}")


def patch(
    model: nn.Module,
    *,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    fused_eval: bool = False,
    stats: Sequence[str] = (),
) -> Fusion | None:
    """Make this instance of a language model train through `tk.linear_cross_entropy`. It is changed in place.

    In training mode with labels, the logits are never built and `output.logits` is None. Every other call gets real
    logits, unless `fused_eval` is set. A call with labels may decide for itself, with `skip_logits=True` or `False`.
    Patching again replaces the options, and takes up a changed scale or softcap. `tk.patch` calls this for a model.
    TRL's trainers go around this patch: give `tk.patch` the trainer.

    A detector with the loss of DETR, Deformable DETR or RT-DETR trains through `tk.detr_loss`, and takes no options.

    Args:
        model: A causal, seq2seq, masked or image-text `PreTrainedModel`, or a wrapper of one, such as a `PeftModel`.
        memory_budget: The bytes that the head may hold beside its gradients, as in `tk.linear_cross_entropy`.
        skip_ignored: Leave ignored tokens, such as a prompt's, out of the head's matmuls, at the price of waiting for
            the device once a step. It has no effect under torch.compile.
        label_smoothing: Trainer's `label_smoothing_factor`, which must then stay 0. Only in training mode.
        z_loss: Adds z_loss * logsumexp(logits)^2 to each token's loss. Only in training mode.
        fused_eval: Build no logits in evaluation mode either, when there are labels. Trainer's `predict` and
            `compute_metrics` still get theirs, as does `generate`.
        stats: Names of `tk.TokenStats`. A call with labels then has them as `output.token_stats`, each in the labels'
            shape, with place i about `labels[..., i]`. `log_prob`, `entropy` and `logsumexp` have gradients.

    Returns:
        The scale, the softcap and whether the logits have a bias. None for a detector.

    Raises:
        ValueError: The model cannot be fused. The message says why, and the model is unchanged. A training step
            raises it too, if a later change to the model has made it so, or if it would train without a
            `label_smoothing` or `z_loss` that was given.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))
        >>> patch(model)
        Fusion(scale=1.0, softcap=None, bias=False)
        >>> tokens = torch.tensor([[464, 3290, 318]])
        >>> model(tokens, labels=tokens).logits is None
        True
    """
    if not isinstance(fused_eval, bool):
        raise TypeError(f"fused_eval must be True or False; got {fused_eval!r}")
    # The module raises now what the first step would.
    checked = tk.nn.LinearCrossEntropyLoss(
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        stats=stats,
    )
    options = Options(memory_budget, checked.skip_ignored, label_smoothing, z_loss, fused_eval, tuple(checked.stats))
    inner = unwrap(model)
    if detr.is_detector(inner):
        if given := [name for name, default in asdict(Options()).items() if getattr(options, name) != default]:
            raise TypeError(f"the patch of {type(inner).__name__} takes no options; got {', '.join(given)}")
        detr.patch(inner)
        return None
    spec = spec_of(inner)
    head = plain_head(inner)
    unpatch(inner)
    forward = ModelForward(inner, spec, options)
    forward.install()
    HeadForward(head, forward.link).install()
    watch_backbone(inner, forward.link)
    has_bias = linear_of(head).bias is not None or spec.bias_name is not None
    # A softcap divides and multiplies by one number, which can leave the scale one rounding away from 1.
    return Fusion(float(f"{spec.logit_scale:.15g}"), spec.softcap, has_bias)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for module in model.modules():
        stop_watching(module)
        if override := override_of(module):
            override.remove()
        if detr.is_detector(module):
            detr.unpatch(module)


def spec_of(model: PreTrainedModel) -> HeadSpec:
    """Raises if the model cannot be fused, and changes nothing."""
    head = plain_head(model)
    check_forward(head)
    check_weight(linear_of(head).weight)
    return learn_spec(model, head)


def unwrap(model: nn.Module) -> PreTrainedModel:
    found = _outermost_models(model) if isinstance(model, nn.Module) else set()
    if len(found) != 1:
        raise TypeError(
            f"model must be a transformers PreTrainedModel or hold exactly one; got {type(model).__name__},"
            f" which holds {len(found)}"
        )
    return found.pop()


def _outermost_models(module: nn.Module) -> set[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {model for child in module.children() for model in _outermost_models(child)}
