"""The two forwards of a patched model: the model's takes the labels, and the head's uses them."""

import functools
import inspect
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tkernels.integrations.transformers.callers import reader_of_logits, wants_predictions
from tkernels.integrations.transformers.errors import LIGER_ADVICE, NotFusableError, ObjectiveError, warn_idle
from tkernels.integrations.transformers.head import check_forward, plain_head
from tkernels.integrations.transformers.options import Options
from tkernels.integrations.transformers.override import Override, override_of
from tkernels.integrations.transformers.recipe import Recipe
from tkernels.integrations.transformers.stand_in import StandIn
from tkernels.integrations.transformers.step import Step

_NO_LABELS = (
    "the model's forward got no labels, so it builds all logits with gradients on. Trainer withholds the labels if it"
    " has compute_loss_func or label_smoothing_factor: in place of the latter, use patch(model, label_smoothing=...)"
)
_EVALUATION_MODE = (
    "the model is in evaluation mode, with gradients on. To train, call model.train(). To evaluate, use torch.no_grad()"
)
_AROUND = "the head was called outside the patched forward, so it builds all logits with gradients on"


class _Running(threading.local):
    """DataParallel runs its replicas in threads. A ContextVar would break torch.compile's graph."""

    def __init__(self) -> None:
        # A list to change in place: at a graph break, torch.compile can lose an assignment to a thread-local.
        # A call that is not fused has None.
        self.steps: list[Step | None] = []


_running = _Running()


def is_in_a_call() -> bool:
    return len(_running.steps) > 0


class Link:
    """The way from a part of a patched model to the whole. A copy of that part alone leads nowhere."""

    def __init__(self) -> None:
        self._model: weakref.ref[nn.Module] | None = None
        self.regularises = False

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def lead_to(self, model: nn.Module, options: Options) -> None:
        # DataParallel's replicas share the original's.
        if self.model is None:
            self._model, self.regularises = weakref.ref(model), options.regularises

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, ()


class ModelForward(Override):
    # For pickles from before there were options.
    _options = Options()

    def __init__(self, model: nn.Module, recipe: Recipe, options: Options) -> None:
        super().__init__(model)
        self._options = options
        self._recipe = recipe
        self._positional_names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self.link = Link()
        self.link.lead_to(model, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"link": Link(), **state})
        self.link.lead_to(self.module, self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # TRL's own head, which lies underneath if its trainer was built first. The backbone's hook tells the user.
        if not self.active or kwargs.get("fused_lm_head"):
            return self.run_stock(*args, **kwargs)
        arguments = {**dict(zip(self._positional_names, args, strict=False)), **kwargs}
        has_labels, training = arguments.get("labels") is not None, self.module.training
        may_fuse = has_labels and (training or (self._options.fused_eval and not wants_predictions()))
        reader = reader_of_logits() if may_fuse else None
        step = self._step(arguments) if may_fuse and reader is None else None
        _running.steps.append(step)
        try:
            output = self.run_stock(*args, **kwargs)
        finally:
            _running.steps.pop()
        if step is not None:
            if not step.reached_head:
                raise NotFusableError(
                    f"its forward went around its head's forward, or another library replaced one. {LIGER_ADVICE}"
                )
            output = _without_logits(output)
        if not torch.is_grad_enabled() or (training and step is not None):
            return output

        if reader is not None:
            reason = f"{reader} reads the model's logits, so they are all built"
        else:
            reason = _NO_LABELS if training else _EVALUATION_MODE
        if self._options.regularises and (training or has_labels):
            values = (output.get("loss"), output.get("logits")) if isinstance(output, Mapping) else output[:2]
            _refuse_backward(values, reason)
        if step is None and (training or has_labels):
            warn_idle(reason)
        return output

    def _step(self, arguments: dict[str, Any]) -> Step:
        head = plain_head(self.module)
        if override_of(head) is None:
            _adopt_new_head(head, self.link)
        options = self._options if self.module.training else self._options.for_evaluation()
        return Step(self._recipe, options, self.module, head, arguments)


class HeadForward(Override):
    # For pickles from before there was one.
    _link = Link()

    def __init__(self, head: nn.Module, link: Link) -> None:
        super().__init__(head)
        self._link = link

    def __call__(self, input: Tensor) -> Any:
        steps = _running.steps
        step = steps[-1] if steps else None
        if step is not None and step.head is self.module:
            return step.run_head(input)
        logits = self.run_stock(input)
        if self.active and not steps and self.module.training and torch.is_grad_enabled():
            if self._link.regularises:
                _refuse_backward((logits,), _AROUND)
            warn_idle(_AROUND)
        return logits


def _refuse_backward(values: tuple[Any, ...], reason: str) -> None:
    """The values are right for whoever only looks at them. A compiled graph has no hook that could wait and see."""
    if torch.compiler.is_compiling():
        raise ObjectiveError(reason)
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            value.register_hook(functools.partial(_refuse, reason))


def _refuse(reason: str, grad: Tensor) -> NoReturn:
    raise ObjectiveError(reason)


@torch.compiler.disable(reason="the head was replaced: patch the model again before compiling")  # type: ignore[untyped-decorator]
def _adopt_new_head(head: nn.Module, link: Link) -> None:
    check_forward(head)
    HeadForward(head, link).install()


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, StandIn) else value for value in output)
    return type(output)(**{name: value for name, value in output.items() if not isinstance(value, StandIn)})
