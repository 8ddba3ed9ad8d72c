"""One step's loss: computed in the head, and handed over if the model then asks for just that loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import tkernels as tk
from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.head import linear_of, weight_of
from tkernels.integrations.transformers.options import Options
from tkernels.integrations.transformers.recipe import IGNORE_INDEX, Recipe
from tkernels.integrations.transformers.stand_in import KeyedStandIn, Request, Scaling, StandIn

_CHANGED_LABELS = "it changed the labels on their way to the loss"
_CHANGED_BIAS = "a hook adds to its logits, or the bias that follows its head has changed: then patch it again"
_IN_FULL = {reason: str(NotFusableError(reason)) for reason in (_CHANGED_LABELS, _CHANGED_BIAS)}


class Step:
    def __init__(
        self, recipe: Recipe, options: Options, model: nn.Module, head: nn.Module, arguments: Mapping[str, Any]
    ) -> None:
        self.recipe = recipe
        self.options = options
        self.model = model
        self.head = head
        self.arguments = arguments
        self.reached_head = False

    def run_head(self, hidden: Tensor) -> StandIn:
        """The loss cannot wait for the model's request: FSDP2 and offloading hold the weight only during this call."""
        self.reached_head = True
        rows, weight, later_bias = hidden.flatten(0, -2), weight_of(self.head), self.recipe.later_bias(self.model)
        ignore_index = self.arguments.get("ignore_index", IGNORE_INDEX)
        target = self.recipe.target(self.arguments, ignore_index, rows.shape[0]).to(hidden.device)
        loss = tk.linear_cross_entropy(
            rows,
            weight,
            target,
            linear_bias=_whole_bias(linear_of(self.head).bias, later_bias, weight),
            ignore_index=ignore_index,
            label_smoothing=self.options.label_smoothing,
            logit_scale=self.recipe.logit_scale,
            softcap=self.recipe.softcap,
            z_loss=self.options.z_loss,
            memory_budget=self.options.memory_budget,
            skip_ignored=self.options.skip_ignored,
        )
        # Trainer's smoothing divides by this count even where the model's own loss does not, as in BART and T5.
        denominator = self.arguments.get("num_items_in_batch") if self.options.label_smoothing else None
        computed = _Computed(loss, self.recipe, later_bias, target, ignore_index, denominator)
        kind = KeyedStandIn if hasattr(linear_of(self.head).weight, "ds_id") else StandIn
        return kind(loss, computed, (*hidden.shape[:-1], weight.shape[0]), hidden.dtype, Scaling(), False)


class _Computed:
    """A mean loss and what went into it, against which all that the model then does is checked."""

    def __init__(
        self,
        mean: Tensor,
        recipe: Recipe,
        later_bias: Tensor | None,
        target: Tensor,
        ignore_index: int,
        denominator: Tensor | int | None,
    ) -> None:
        self.mean = mean
        self.recipe = recipe
        self.later_bias = later_bias
        self.target = target
        self.ignore_index = ignore_index
        self.denominator = denominator.to(mean.device) if isinstance(denominator, Tensor) else denominator

    def admit_bias(self, bias: Tensor) -> None:
        if bias is self.later_bias:
            return
        # A model that is spread over devices adds a copy. The gradient of a trained one could not be vouched for.
        if self.later_bias is None or bias.requires_grad or self.later_bias.requires_grad:
            raise NotFusableError(_CHANGED_BIAS)
        _require((bias == self.later_bias.to(bias.device)).all(), _CHANGED_BIAS)

    def answer(self, loss: Tensor, request: Request) -> Tensor:
        """`loss` is the mean as it came out of the head's hooks."""
        if request.scaling != self.recipe.scaling:
            raise NotFusableError("a hook scales its logits, or its scale or softcap has changed: then patch it again")
        if request.has_later_bias != (self.later_bias is not None):
            raise NotFusableError(_CHANGED_BIAS)
        if request.ignore_index != self.ignore_index:
            raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {self.ignore_index}")
        _require((request.target == self.target).all(), _CHANGED_LABELS)
        # If FSDP2 has rounded it as it would the logits, it stays in the graph for its backward hook alone.
        mean = loss if loss.dtype == self.mean.dtype else self.mean + 0 * loss
        if request.reduction != "sum" and self.denominator is None:
            # A product even for a mean: models add to their loss in place, which a hook's output may not allow.
            return mean * 1
        count = (self.target != self.ignore_index).sum()
        # A step without labels divides this by 0, and so sends back a gradient that is infinite.
        total = torch.where(count == 0, 0.0, mean * count)
        return total if request.reduction == "sum" or self.denominator is None else total / self.denominator


def _whole_bias(own: Tensor | None, later: Tensor | None, weight: Tensor) -> Tensor | None:
    if later is None:
        return own
    # Only torch.compile sees a buffer as a type of its own.
    if type(later) not in (nn.Parameter, nn.Buffer, Tensor):
        raise NotFusableError(f"the bias that follows its head is a {type(later).__name__}")
    later = later.reshape(-1).to(weight.device, weight.dtype)
    return later if own is None else own + later


def _require(condition: Tensor, reason: str) -> None:
    if condition.is_cpu and not torch.compiler.is_compiling() and not condition:
        raise NotFusableError(reason)
    # Elsewhere, raising would wait for the device.
    torch._assert_async(condition, _IN_FULL[reason])
