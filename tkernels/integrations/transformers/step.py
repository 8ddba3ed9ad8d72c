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
from tkernels.integrations.transformers.stand_in import Request, Scaling, StandIn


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
        shape = (*hidden.shape[:-1], weight.shape[0])
        return StandIn(loss, partial(self.answer, loss), shape, hidden.dtype, Scaling())

    def answer(self, mean: Tensor, carried: Tensor, request: Request) -> Tensor:
        """`carried` is the mean as it came out of the head's hooks."""
        if request.scaling != self.recipe.scaling:
            raise NotFusableError("a hook scales its logits, or its scale or softcap has changed: then patch it again")
        if request.ignore_index != self.ignore_index:
            raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {self.ignore_index}")
        same_target = (request.target == self.target).all()
        if same_target.is_cpu and not torch.compiler.is_compiling() and not same_target:
            raise NotFusableError("it changed the labels on their way to the loss")
        if carried.dtype != mean.dtype:
            # FSDP2 has rounded it as it would the logits. It stays in the graph for FSDP2's backward hook alone.
            mean = mean + 0 * carried
        factor = (self.target != self.ignore_index).sum() if request.reduction == "sum" else 1
        # Where raising would wait for the device, a wrong target gives NaN, as a bad label does in every op.
        return mean * torch.where(same_target, factor, mean.new_full((), torch.nan))
