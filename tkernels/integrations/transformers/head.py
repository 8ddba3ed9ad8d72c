"""Find the layer that makes the logits, and make sure that it is only a matmul."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tkernels import _torch
from tkernels.integrations.language import NotFusableError
from tkernels.integrations.transformers.override import replaced_forward


def plain_head(model: Any) -> nn.Module:
    """The layer whose forward would run the matmul now: a Linear, or PEFT's Linear with some trainable rows."""
    head: nn.Module | None = model.get_output_embeddings()
    if head is None:
        raise NotFusableError("it has no language-modelling head: get_output_embeddings() gives None")
    _check_hooks(head)
    while (inner := _delegate_of(head)) is not None:
        head = inner
        _check_hooks(head)
    kind = type(linear_of(head))
    if kind.__name__ == "FullyShardedDataParallel":
        raise NotFusableError(
            "FSDP1 has wrapped its head as a unit of its own, which the patch does not enter. Leave the head out of"
            " auto_wrap_policy, or use FSDP2's fully_shard"
        )
    if kind.forward is not nn.Linear.forward:
        raise NotFusableError(
            f"its head is a {kind.__module__}.{kind.__name__}, and an adapter, a quantised layer or anything else"
            " that is not a plain torch.nn.Linear would be bypassed"
        )
    return head


def linear_of(head: Any) -> Any:
    return head.base_layer if _is_from_peft(head, "TrainableTokensLayer") else head


def shape_of(head: Any) -> tuple[int, int]:
    """The classes and the width. A layer's own numbers are a last resort, as PEFT swaps those of a tied copy."""
    linear = linear_of(head)
    weight = dict(linear.named_parameters(recurse=False)).get("weight")
    # ZeRO-3 empties a parameter and keeps its shape aside, and FSDP1 flattens it.
    shape: Any = () if weight is None else getattr(weight, "ds_shape", weight.shape)
    return (shape[0], shape[1]) if len(shape) == 2 else (linear.out_features, linear.in_features)


def weight_of(head: Any) -> Tensor:
    has_trainable_rows = _is_from_peft(head, "TrainableTokensLayer")
    weight: Tensor = head.get_merged_weights(head.active_adapters) if has_trainable_rows else head.weight
    return weight


def is_split_by_transformers(head: nn.Module) -> bool:
    """Its tensor parallelism wraps the forward, to make a DTensor of the input and to gather the logits."""
    return getattr(replaced_forward(head), "__module__", None) == "transformers.distributed.tensor_parallel"


def check_forward(head: nn.Module) -> None:
    if replaced_forward(head) is not None and not is_split_by_transformers(head):
        raise NotFusableError("its head's forward has been replaced, and the replacement would be bypassed")


def check_weight(weight: Tensor) -> None:
    if type(weight) not in (nn.Parameter, Tensor, DTensor):
        raise NotFusableError(f"its head's weight is a {type(weight).__name__}, which may be quantised")


def _check_hooks(layer: nn.Module) -> None:
    if _torch.has_backward_hooks(layer):
        raise NotFusableError("its head has a backward hook, which needs the gradient of the logits")


def _delegate_of(layer: Any) -> Any:
    """The layer that one of PEFT's wrappers would call. The wrapper still runs, so a wrong answer fails the step."""
    if _is_from_peft(layer, "ModulesToSaveWrapper"):
        names = layer.active_adapters
        copies = layer.modules_to_save
        uses_copy = not layer.disable_adapters and len(names) > 0 and all(name in copies for name in names)
        return copies[names[0]] if uses_copy else layer.original_module
    if _is_from_peft(layer, "TrainableTokensWrapper"):
        return layer.token_adapter
    if _is_from_peft(layer, "TrainableTokensLayer"):
        has_rows = any(name in layer.trainable_tokens_delta for name in layer.active_adapters)
        return None if has_rows and not (layer.disable_adapters or layer.merged) else layer.base_layer
    return None


def _is_from_peft(layer: nn.Module, name: str) -> bool:
    """By name, as PEFT need not be installed. FSDP2 makes a subclass of what it shards, with the same forward."""
    forward = type(layer).forward
    return any(
        kind.__name__ == name and kind.__module__.startswith("peft.") and getattr(kind, "forward", None) is forward
        for kind in type(layer).__mro__
    )
