"""One step's loss: computed in the head, and handed over if the model then asks for just that loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

import tkernels as tk
from tkernels import _torch
from tkernels.integrations.language import IGNORE_INDEX, NotFusableError
from tkernels.integrations.transformers.head import check_weight, is_split_by_transformers, linear_of, weight_of
from tkernels.integrations.transformers.spec import HeadSpec
from tkernels.integrations.transformers.stand_in import KeyedStandIn, Request, Scaling, StandIn
from tkernels.integrations.transformers.stats import loss_with_stats
from tkernels.lm_head import LocalHead, local_head, whole_tensor

_CHANGED_LABELS = "it changed the labels on their way to the loss"
_CHANGED_BIAS = "a hook adds to its logits, or the bias that follows its head has changed: then patch it again"
_IN_FULL = {reason: str(NotFusableError(reason)) for reason in (_CHANGED_LABELS, _CHANGED_BIAS)}


@dataclass(frozen=True)
class Options:
    """What the user asked of the patch."""

    memory_budget: int | None = None
    skip_ignored: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    fused_eval: bool = False
    stats: tuple[str, ...] = ()

    @property
    def regularises(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)

    def for_step(self, training: bool, trainer_smoothing: float) -> "Options":
        """An evaluation gives the stock loss, whether or not it is fused. That includes Trainer's own smoothing."""
        label_smoothing = trainer_smoothing or (self.label_smoothing if training else 0.0)
        z_loss = self.z_loss if training else 0.0
        return Options(self.memory_budget, self.skip_ignored, label_smoothing, z_loss, self.fused_eval, self.stats)


class Step:
    """A call of the model with labels. If it is not fused, it is here only for its statistics."""

    def __init__(
        self,
        spec: HeadSpec,
        options: Options,
        model: nn.Module,
        head: nn.Module,
        arguments: Mapping[str, Any],
        is_fused: bool,
    ) -> None:
        self.spec = spec
        self.options = options
        self.model = model
        self.head = head
        self.arguments = arguments
        self.is_fused = is_fused
        self.ignore_index = arguments.get("ignore_index", IGNORE_INDEX)
        self.computed: _Computed | None = None

    def run_head(self, hidden: Tensor) -> StandIn:
        """The loss cannot wait for the model's request: FSDP2 and offloading hold the weight only during this call."""
        weight = weight_of(self.head)
        later_bias = self.spec.later_bias(self.model)
        head = self._local_head(hidden.flatten(0, -2), weight, later_bias)
        target = self.spec.target(self.arguments, self.ignore_index, head.input.shape[0]).to(hidden.device)
        options = self.options
        loss, stats = loss_with_stats(
            head,
            target,
            options.stats,
            options.label_smoothing,
            options.z_loss,
            ignore_index=self.ignore_index,
            logit_scale=self.spec.logit_scale,
            softcap=self.spec.softcap,
            memory_budget=options.memory_budget,
            skip_ignored=options.skip_ignored,
        )
        results = {"loss": loss, **self._like_labels(stats)}
        # Trainer's smoothing divides by this count even where the model's own loss does not, as in BART and T5.
        denominator = self.arguments.get("num_items_in_batch") if options.label_smoothing else None
        self.computed = _Computed(results, self.spec, later_bias, target, self.ignore_index, denominator)
        kind = KeyedStandIn if hasattr(linear_of(self.head).weight, "ds_id") else StandIn
        return kind(dict(results), self.computed, (*hidden.shape[:-1], weight.shape[0]), hidden.dtype, Scaling(), False)

    def stats_of(self, logits: Tensor) -> tk.TokenStats:
        """From the logits that the model has returned, which have had its bias, scale and softcap."""
        rows = whole_tensor(logits).flatten(0, -2)
        target = self.spec.target(self.arguments, self.ignore_index, rows.shape[0]).to(rows.device)
        stats = tk.token_stats(rows, target, stats=self.options.stats, ignore_index=self.ignore_index)
        return tk.TokenStats(**self._like_labels(stats))

    def _local_head(self, rows: Tensor, weight: Tensor, later_bias: Tensor | None) -> LocalHead:
        if isinstance(weight, DTensor):
            if later_bias is not None:
                raise NotFusableError("it adds a bias after a head that is tensor-parallel")
            if is_split_by_transformers(self.head) and not isinstance(rows, DTensor):
                replicated = [Replicate() for _ in weight.placements]
                rows = DTensor.from_local(rows, weight.device_mesh, replicated, run_check=False)
        head = local_head(rows, weight, _whole_bias(linear_of(self.head).bias, later_bias, weight))
        check_weight(head.weight)
        return head

    def _like_labels(self, stats: tk.TokenStats) -> dict[str, Tensor]:
        fills = {name: -1 if name == "argmax" else 0 for name in self.options.stats}
        return {
            name: self.spec.like_labels(getattr(stats, name), fill, self.arguments, self.ignore_index)
            for name, fill in fills.items()
        }


class _Computed:
    """A mean loss, statistics and what went into them, against which all that the model then does is checked."""

    def __init__(
        self,
        results: dict[str, Tensor],
        spec: HeadSpec,
        later_bias: Tensor | None,
        target: Tensor,
        ignore_index: int,
        denominator: Tensor | int | None,
    ) -> None:
        self.results = results
        self.spec = spec
        self.later_bias = later_bias
        self.target = target
        self.ignore_index = ignore_index
        self.denominator = denominator.to(target.device) if isinstance(denominator, Tensor) else denominator

    def admit_bias(self, bias: Tensor) -> None:
        if bias is self.later_bias:
            return
        # A model that is spread over devices adds a copy. The gradient of a trained one could not be vouched for.
        if self.later_bias is None or bias.requires_grad or self.later_bias.requires_grad:
            raise NotFusableError(_CHANGED_BIAS)
        _require((bias == self.later_bias.to(bias.device)).all(), _CHANGED_BIAS)

    def answer(self, results: dict[str, Tensor], request: Request) -> Tensor:
        """`results` are as they came out of the head's hooks."""
        if request.scaling != self.spec.scaling:
            raise NotFusableError("a hook scales its logits, or its scale or softcap has changed: then patch it again")
        if request.has_later_bias != (self.later_bias is not None):
            raise NotFusableError(_CHANGED_BIAS)
        if request.ignore_index != self.ignore_index:
            raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {self.ignore_index}")
        _require((request.target == self.target).all(), _CHANGED_LABELS)
        self.results = {name: _unrounded(own, results[name]) for name, own in self.results.items()}
        if request.reduction == "sum":
            return self.total()
        if self.denominator is not None:
            return self.total() / self.denominator
        # A new tensor: models add to their loss in place, which a hook's output may not allow.
        return self.results["loss"] * 1

    def total(self) -> Tensor:
        count = (self.target != self.ignore_index).sum()
        # A step without labels divides this by 0, and so sends back a gradient that is infinite.
        return torch.where(count == 0, 0.0, self.results["loss"] * count)

    def token_stats(self) -> tk.TokenStats:
        return tk.TokenStats(*[self.results.get(name) for name in tk.TokenStats._fields])


def _unrounded(own: Tensor, hooked: Tensor) -> Tensor:
    """If FSDP2 has rounded a result as it would the logits, that copy stays in the graph for its hook alone."""
    return hooked if hooked.dtype == own.dtype else own + 0 * hooked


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
    _torch.assert_async(condition, _IN_FULL[reason])
