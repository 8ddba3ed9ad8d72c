"""Find the layer that makes the logits, and make sure that it is only a matrix product."""

from typing import Any

from torch import Tensor, nn

from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.override import replaced_forward


def plain_head(model: Any) -> nn.Linear:
    head: nn.Linear | None = model.get_output_embeddings()
    if head is None:
        raise NotFusableError("it has no language-modelling head: get_output_embeddings() gives None")
    kind = type(head)
    if kind.forward is not nn.Linear.forward:
        raise NotFusableError(
            f"its head is a {kind.__module__}.{kind.__name__}, and an adapter, a quantised layer or anything else"
            " that is not a plain torch.nn.Linear would be bypassed"
        )
    if head._backward_hooks or head._backward_pre_hooks:
        raise NotFusableError("its head has a backward hook, which needs the gradient of the logits")
    return head


def check_forward(head: nn.Linear) -> None:
    if replaced_forward(head) is not None:
        raise NotFusableError("its head's forward has been replaced, and the replacement would be bypassed")


def check_weight(weight: Tensor) -> None:
    if type(weight) not in (nn.Parameter, Tensor):
        raise NotFusableError(f"its head's weight is a {type(weight).__name__}: quantised, or split between devices")
