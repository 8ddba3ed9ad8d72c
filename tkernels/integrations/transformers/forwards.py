"""What runs in a patched model: its forward takes the labels, its head's uses them, and its backbone keeps watch."""

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tkernels import _migrations
from tkernels.integrations.language import LIGER_ADVICE, NotFusableError, ObjectiveError, warn_idle
from tkernels.integrations.transformers.callers import is_under_trl, reader_of_logits, wants_predictions
from tkernels.integrations.transformers.head import check_forward, plain_head
from tkernels.integrations.transformers.override import Override, override_of
from tkernels.integrations.transformers.spec import HeadSpec
from tkernels.integrations.transformers.stand_in import StandIn
from tkernels.integrations.transformers.stats import with_token_stats
from tkernels.integrations.transformers.step import Options, Step

_NO_LABELS = (
    "the model's forward got no labels, so it builds all logits with gradients on. Trainer withholds the labels if it"
    " has label_smoothing_factor, for which call tk.patch(trainer), or compute_loss_func, for which use stats"
)
_EVALUATION_MODE = (
    "the model is in evaluation mode, with gradients on. To train, call model.train(). To evaluate, use torch.no_grad()"
)
_LOGITS_WANTED = "skip_logits=False asks for the logits, and so for the model's own loss"
_AROUND = "the head was called outside the patched forward, so it builds all logits with gradients on"
_TRL = (
    "this TRL trainer computes the loss in a head of its own, around the patch on its model. Unpatch the model,"
    " and call tk.patch(trainer), which has no z_loss, and takes SFT's smoothing from label_smoothing_factor"
)
_WATCH = "_tkernels_watch"


class Smoothed(NamedTuple):
    """The labels that Trainer withholds when it smooths them. A fused call then gives the sum of Trainer's loss."""

    labels: Tensor
    label_smoothing: float


class _Running(threading.local):
    """DataParallel runs its replicas in threads. A ContextVar would break torch.compile's graph."""

    def __init__(self) -> None:
        # A list to change in place: at a graph break, torch.compile can lose an assignment to a thread-local.
        # A call that wants nothing of the head has None.
        self.steps: list[Step | None] = []


_running = _Running()


class Link:
    """The way from a part of a patched model to the whole. A copy of that part alone leads nowhere."""

    def __init__(self) -> None:
        self._model: weakref.ref[nn.Module] | None = None
        self.regularises = False
        self.wants_only_loss = False

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def lead_to(self, model: nn.Module, options: Options) -> None:
        # DataParallel's replicas share the original's.
        if self.model is None:
            self._model = weakref.ref(model)
            self.regularises = options.regularises

    @contextmanager
    def evaluating(self, wants_only_loss: bool) -> Iterator[None]:
        self.wants_only_loss = wants_only_loss
        try:
            yield
        finally:
            self.wants_only_loss = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, ()


class ModelForward(Override):
    def __init__(self, model: nn.Module, spec: HeadSpec, options: Options) -> None:
        super().__init__(model)
        self.options = options
        self.spec = spec
        self._positional_names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self.link = Link()
        self.link.lead_to(model, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.link.lead_to(self.module, self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # TRL's own head, which lies underneath if its trainer was built first. The backbone's hook tells the user.
        if not self.active or kwargs.get("fused_lm_head"):
            return self.run_stock(*args, **kwargs)
        skip_logits: bool | None = kwargs.pop("skip_logits", None)
        smoothed: Smoothed | None = kwargs.pop("tkernels_smoothed", None)
        if smoothed is not None:
            kwargs["labels"] = smoothed.labels
        arguments = {**dict(zip(self._positional_names, args, strict=False)), **kwargs}
        has_labels = arguments.get("labels") is not None
        may_fuse = has_labels and (self._skips_by_default() if skip_logits is None else bool(skip_logits))
        reader = reader_of_logits() if may_fuse else None
        is_fused = may_fuse and reader is None
        step = self._step(arguments, is_fused, smoothed) if is_fused or (has_labels and self.options.stats) else None

        _running.steps.append(step)
        try:
            output = self.run_stock(*args, **kwargs)
        finally:
            _running.steps.pop()
        if step is not None:
            output = _finished(output, step, smoothed)

        training = self.module.training
        if torch.is_grad_enabled() and (training or has_labels) and not (training and is_fused):
            reason = _reason_for(reader, training, has_labels)
            if self.options.regularises:
                values = (output.get("loss"), output.get("logits")) if isinstance(output, Mapping) else output[:2]
                _refuse_backward(values, reason)
            if not is_fused and skip_logits is not False:
                warn_idle(reason)
        return output

    def _skips_by_default(self) -> bool:
        return (
            self.module.training or self.link.wants_only_loss or (self.options.fused_eval and not wants_predictions())
        )

    def _step(self, arguments: dict[str, Any], is_fused: bool, smoothed: Smoothed | None) -> Step:
        head = plain_head(self.module)
        if override_of(head) is None:
            _adopt_new_head(head, self.link)
        options = self.options.for_step(self.module.training, 0.0 if smoothed is None else smoothed.label_smoothing)
        return Step(self.spec, options, self.module, head, arguments, is_fused)


class HeadForward(Override):
    def __init__(self, head: nn.Module, link: Link) -> None:
        super().__init__(head)
        self.link = link

    def __call__(self, input: Tensor) -> Any:
        steps = _running.steps
        step = steps[-1] if steps else None
        if step is not None and step.head is self.module and step.is_fused:
            return step.run_head(input)
        logits = self.run_stock(input)
        if self.active and not steps and self.module.training and torch.is_grad_enabled():
            if self.link.regularises:
                _refuse_backward((logits,), _AROUND)
            warn_idle(_AROUND)
        return logits


class BackboneWatch:
    """A pre-hook that tells when another library goes around the patch: TRL's trainers, or a forward such as Liger's.

    They run neither the patched forward nor the head, so the backbone is the one place from which they can be seen.
    """

    def __init__(self, link: Link) -> None:
        self.link = link

    def __call__(self, backbone: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled() or len(_running.steps) > 0:
            return
        reason = _TRL if is_under_trl() else _replacement_of(self.link.model)
        if reason is not None:
            if self.link.regularises and backbone.training:
                raise ObjectiveError(reason)
            warn_idle(reason)


def watch_backbone(model: PreTrainedModel, link: Link) -> None:
    backbone = model.base_model
    if backbone is not model:
        vars(backbone)[_WATCH] = backbone.register_forward_pre_hook(BackboneWatch(link))


def stop_watching(module: nn.Module) -> None:
    if _WATCH in vars(module):
        vars(module).pop(_WATCH).remove()
    _migrations.remove_former_backbone_hook(module)


def _replacement_of(model: nn.Module | None) -> str | None:
    """None where the backbone has only been called by itself."""
    if model is None or isinstance(model.forward, Override):
        return None
    forward = inspect.unwrap(model.forward, stop=lambda inner: isinstance(inner, Override))
    owner = getattr(forward, "__module__", None) or ""
    if owner.startswith("tkernels.") or owner == type(model).forward.__module__:
        return None
    advice = LIGER_ADVICE if owner.startswith("liger_kernel.") else "Leave the model's forward to the patch"
    return f"{owner} has replaced the patched forward. {advice}"


def _finished(output: Any, step: Step, smoothed: Smoothed | None) -> Any:
    if not step.is_fused:
        return with_token_stats(output, step.stats_of(_logits_of(output)))
    if step.computed is None:
        raise NotFusableError(
            f"its forward went around its head's forward, or another library replaced one. {LIGER_ADVICE}"
        )
    # Trainer's smoothing leaves out what the model adds to its cross entropy, such as a router's loss.
    output = _without_logits(output, None if smoothed is None else step.computed.total())
    return with_token_stats(output, step.computed.token_stats()) if step.options.stats else output


def _logits_of(output: Any) -> Tensor:
    """In a tuple, only losses come before them."""
    logits: Tensor = next(x for x in output if x.ndim > 1) if isinstance(output, tuple) else output["logits"]
    return logits


def _without_logits(output: Any, new_loss: Tensor | None) -> Any:
    if isinstance(output, tuple):
        values = tuple(None if isinstance(value, StandIn) else value for value in output)
        return values if new_loss is None else (new_loss, *values[1:])
    fields = {name: value for name, value in output.items() if not isinstance(value, StandIn)}
    if new_loss is not None:
        fields["loss"] = new_loss
    return type(output)(**fields)


def _reason_for(reader: str | None, training: bool, has_labels: bool) -> str:
    """Why a call with gradients on is no fused training step."""
    if reader is not None:
        return f"{reader} reads the model's logits, so they are all built"
    if not training:
        return _EVALUATION_MODE
    return _LOGITS_WANTED if has_labels else _NO_LABELS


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
