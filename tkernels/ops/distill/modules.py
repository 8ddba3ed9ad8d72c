from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.linear_head.layer import parse_budget
from tkernels.frames.rows.batch import Settings, parse_settings
from tkernels.host import arguments
from tkernels.host.module import Loss
from tkernels.ops.distill.api import distill_loss, linear_distill_loss
from tkernels.ops.distill.options import parse_options
from tkernels.ops.distill.teachers import LinearTeacher, TopKTeacher
from tkernels.ops.token_stats.options import parse_stats


class DivergenceLoss(Loss):
    def __init__(
        self,
        divergence: str,
        beta: float | None,
        temperature: float,
        hard_weight: float,
        stats: Sequence[str],
        settings: Settings,
    ) -> None:
        super().__init__(reduction=settings.reduction)
        no_input = torch.empty(0, device="cpu")
        parse_settings(settings, no_input, dim=0)
        parse_options(divergence, beta, temperature, hard_weight, no_input)
        self.divergence, self.beta, self.temperature, self.hard_weight = divergence, beta, temperature, hard_weight
        self.ignore_index, self.logit_scale, self.softcap = (
            settings.ignore_index,
            settings.logit_scale,
            settings.softcap,
        )
        self.stats = parse_stats(stats)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored module may have a beta beside a divergence that takes none."""
        beta = state["beta"] if state["divergence"] == "jsd" else None
        super().__setstate__({**state, "beta": beta})  # type: ignore[no-untyped-call]


class DistillLoss(DivergenceLoss):
    """`tkernels.distill_loss` as a module."""

    def __init__(
        self,
        *,
        divergence: str = "kl",
        beta: float | None = None,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        stats: Sequence[str] = (),
        ignore_index: int | None = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        inplace: bool = False,
    ) -> None:
        settings = Settings(ignore_index, reduction, None, logit_scale, softcap)
        super().__init__(divergence, beta, temperature, hard_weight, stats, settings)
        self.inplace = arguments.flag("inplace", inplace)

    def forward(
        self,
        input: Tensor,
        teacher: Tensor | TopKTeacher,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        return distill_loss(input, teacher, target, normalizer=normalizer, **self._options())


class LinearDistillLoss(DivergenceLoss):
    """`tkernels.linear_distill_loss` as a module. The heads stay the models'."""

    def __init__(
        self,
        *,
        divergence: str = "kl",
        beta: float | None = None,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        stats: Sequence[str] = (),
        ignore_index: int | None = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
    ) -> None:
        settings = Settings(ignore_index, reduction, None, logit_scale, softcap)
        super().__init__(divergence, beta, temperature, hard_weight, stats, settings)
        parse_budget(memory_budget)
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        teacher: Tensor | LinearTeacher | TopKTeacher,
        target: Tensor | None = None,
        *,
        linear_bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        given = {"linear_bias": linear_bias, "normalizer": normalizer, **self._options()}
        return linear_distill_loss(input, linear_weight, teacher, target, **given)
