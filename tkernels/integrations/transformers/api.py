"""Put the patch on a model, and take it off."""

from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tkernels.integrations.transformers.forwards import HeadForward, ModelForward
from tkernels.integrations.transformers.head import check_forward, check_weight, plain_head
from tkernels.integrations.transformers.override import override_of
from tkernels.integrations.transformers.probe import learn_recipe


@dataclass(frozen=True)
class Fusion:
    """What `patch` fused: z = scale * (hidden @ weight.T + bias), and then softcap * tanh(z / softcap)."""

    scale: float
    softcap: float | None
    bias: bool


def patch(model: nn.Module) -> Fusion:
    """Make this instance of a causal language model train through `tk.linear_cross_entropy`.

    In training mode with labels, the logits are never built and `output.logits` is None. Every other call gets real
    logits. Patching again is harmless, and takes up a changed scale or softcap.

    Args:
        model: A `PreTrainedModel`, or a wrapper of one, such as a `PeftModel`.

    Returns:
        The scale, the softcap and whether the head has a bias.

    Raises:
        ValueError: The model cannot be fused. The message says why, and the model is unchanged. A training step
            raises it too, if a later change to the model has made it so.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))
        >>> patch(model)
        Fusion(scale=1.0, softcap=None, bias=False)
        >>> tokens = torch.tensor([[464, 3290, 318]])
        >>> model(tokens, labels=tokens).logits is None
        True
    """
    inner = _unwrap(model)
    head = plain_head(inner)
    check_forward(head)
    # FSDP2 will gather a sharded weight before the head runs, where it is checked again.
    if not isinstance(head.weight, DTensor):
        check_weight(head.weight)
    recipe = learn_recipe(inner, head)
    unpatch(inner)
    ModelForward(inner, recipe).install()
    HeadForward(head).install()
    # A softcap divides and multiplies by one number, which can leave the scale one rounding away from 1.
    return Fusion(float(f"{recipe.logit_scale:.15g}"), recipe.softcap, head.bias is not None)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    for module in model.modules():
        if override := override_of(module):
            override.remove()


def _unwrap(model: nn.Module) -> PreTrainedModel:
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
