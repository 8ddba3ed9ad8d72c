"""One training step's loss: computed in the head, and handed over if the model then asks for just that loss."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import tkernels as tk
from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.head import check_weight
from tkernels.integrations.transformers.recipe import IGNORE_INDEX, Recipe
from tkernels.integrations.transformers.stand_in import KeyedStandIn, Request, Scaling, StandIn

_BAD_LABELS = (
    "labels must be from 0 to below the vocabulary size, or be ignore_index, which is -100 by default."
    " tkernels.configure(check=True) names the label at fault"
)
_CHANGED_LABELS = "it changed the labels on their way to the loss"
_CHANGED_LABELS_IN_FULL = str(NotFusableError(_CHANGED_LABELS))


class Step:
    def __init__(self, recipe: Recipe, head: nn.Linear, arguments: Mapping[str, Any]) -> None:
        self.recipe = recipe
        self.head = head
        self.ignore_index: int = arguments.get("ignore_index", IGNORE_INDEX)
        self.target = recipe.target(arguments, self.ignore_index)
        self.reached_head = False

    def run_head(self, hidden: Tensor) -> StandIn:
        """The loss cannot wait for the model's request: FSDP2 and offloading hold the weight only during this call."""
        self.reached_head = True
        weight = self.head.weight
        check_weight(weight)
        self.target = self.target.to(hidden.device)
        loss = tk.linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            self.target,
            linear_bias=self.head.bias,
            ignore_index=self.ignore_index,
            logit_scale=self.recipe.logit_scale,
            softcap=self.recipe.softcap,
        )
        # With checks off a bad label only makes the loss NaN, and Trainer would log that as 0 and train on.
        label = self.target.long()
        torch._assert_async(((label == self.ignore_index) | ((label >= 0) & (label < len(weight)))).all(), _BAD_LABELS)
        shape = (*hidden.shape[:-1], weight.shape[0])
        kind = KeyedStandIn if hasattr(weight, "ds_id") else StandIn
        return kind(loss, partial(self.answer, loss), shape, hidden.dtype, Scaling())

    def answer(self, mean: Tensor, carried: Tensor, request: Request) -> Tensor:
        """`carried` is the mean as it came out of the head's hooks."""
        if request.scaling != self.recipe.scaling:
            raise NotFusableError("a hook scales its logits, or its scale or softcap has changed: then patch it again")
        if request.ignore_index != self.ignore_index:
            raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {self.ignore_index}")
        same_target = (request.target == self.target).all()
        if same_target.is_cpu and not torch.compiler.is_compiling() and not same_target:
            raise NotFusableError(_CHANGED_LABELS)
        # Elsewhere, raising would wait for the device.
        torch._assert_async(same_target, _CHANGED_LABELS_IN_FULL)
        # If FSDP2 has rounded it as it would the logits, it stays in the graph for its backward hook alone.
        loss = carried if carried.dtype == mean.dtype else mean + 0 * carried
        # A product even for a mean: models add to their loss in place, which a hook's output may not allow.
        return loss * ((self.target != self.ignore_index).sum() if request.reduction == "sum" else 1)
