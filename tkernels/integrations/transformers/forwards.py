"""The two forwards of a patched model: the model's takes the labels, and the head's uses them."""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from tkernels.integrations.transformers.errors import NotFusableError, warn_idle, warn_unregularised
from tkernels.integrations.transformers.head import check_forward, plain_head
from tkernels.integrations.transformers.options import Options
from tkernels.integrations.transformers.override import Override, override_of
from tkernels.integrations.transformers.recipe import Recipe
from tkernels.integrations.transformers.stand_in import StandIn
from tkernels.integrations.transformers.step import Step


class _Running(threading.local):
    """DataParallel runs its replicas in threads. A ContextVar would break torch.compile's graph."""

    def __init__(self) -> None:
        # A list to change in place: at a graph break, torch.compile can lose an assignment to a thread-local.
        self.steps: list[Step] = []


_running = _Running()


def is_in_a_step() -> bool:
    return len(_running.steps) > 0


class ModelForward(Override):
    # For pickles from before there were options.
    _options = Options()

    def __init__(self, model: nn.Module, recipe: Recipe, options: Options) -> None:
        super().__init__(model)
        self._options = options
        self._recipe = recipe
        self._positional_names = tuple(inspect.signature(type(model).forward).parameters)[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # TRL's own head, which lies underneath if its trainer was built first. The backbone's hook tells the user.
        if not self.active or kwargs.get("fused_lm_head"):
            return self.run_stock(*args, **kwargs)
        arguments = {**dict(zip(self._positional_names, args, strict=False)), **kwargs}
        has_labels = arguments.get("labels") is not None
        if has_labels and not self.module.training and self._options.regularises and torch.is_grad_enabled():
            warn_unregularised()
        if has_labels and (self.module.training or self._options.fused_eval):
            return self._run_fused(arguments, args, kwargs)
        if (self.module.training or has_labels) and torch.is_grad_enabled():
            warn_idle()
        return self.run_stock(*args, **kwargs)

    def _run_fused(self, arguments: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        head = plain_head(self.module)
        if override_of(head) is None:
            _adopt_new_head(head)
        options = self._options if self.module.training else self._options.for_evaluation()
        step = Step(self._recipe, options, self.module, head, arguments)
        _running.steps.append(step)
        try:
            output = self.run_stock(*args, **kwargs)
        finally:
            _running.steps.pop()
        if not step.reached_head:
            raise NotFusableError("its forward went around its head's forward, or another library replaced one of them")
        return _without_logits(output)


class HeadForward(Override):
    def __call__(self, input: Tensor) -> Any:
        steps = _running.steps
        if steps and steps[-1].head is self.module:
            return steps[-1].run_head(input)
        # With its adapter off, a head with trainable rows passes the call on to the plain one inside it.
        passes_on = len(steps) > 0 and any(child is steps[-1].head for child in self.module.children())
        if self.active and not passes_on and self.module.training and torch.is_grad_enabled():
            warn_idle()
        return self.run_stock(input)


@torch.compiler.disable(reason="the head was replaced: patch the model again before compiling")  # type: ignore[untyped-decorator]
def _adopt_new_head(head: nn.Module) -> None:
    check_forward(head)
    HeadForward(head).install()


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, StandIn) else value for value in output)
    return type(output)(**{name: value for name, value in output.items() if not isinstance(value, StandIn)})
