"""`tk.patch` for transformers' Trainer: its model, its label smoothing, its evaluation, and Liger beside them."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from tkernels.integrations.language import IGNORE_INDEX, LIGER_ADVICE, NotFusableError, insert_base, remove_base
from tkernels.integrations.transformers import api
from tkernels.integrations.transformers.forwards import ModelForward, Smoothed
from tkernels.integrations.transformers.override import override_of

_LIGER_LOSSES = ("fused_linear_cross_entropy", "cross_entropy")


def patch(trainer: Any, **options: Any) -> None:
    if trainer.compute_loss_func is not None:
        raise NotFusableError(
            'compute_loss_func needs the logits. Drop it, call tk.patch(trainer, stats=["log_prob"]), and override'
            " compute_loss to make your loss from output.token_stats"
        )
    # Errors send the users of a patched model here, and they must not lose its z-loss on the way.
    if not isinstance(trainer, _FusedTrainer) and (forward := _patched_forward(trainer.model)):
        options = asdict(forward.options) | options
    if trainer.label_smoother is not None:
        _check_smoothing(trainer, options)
    if trainer.args.use_liger_kernel:
        _check_liger(trainer)
    # The last step that can raise, and the first that changes anything.
    api.patch(trainer.model, **options)
    trainer._tkernels_options = options
    insert_base(trainer, _FusedTrainer)


def unpatch(trainer: Any) -> None:
    api.unpatch(trainer.model)
    vars(trainer).pop("_tkernels_options", None)
    remove_base(trainer)


class _FusedTrainer(Trainer):
    """Whenever the model has lost its patch, this is the stock Trainer."""

    _tkernels_options: dict[str, Any]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Liger is applied here. Its losses are off for this call alone, as other trainers may share the arguments."""
        config = self.args.liger_kernel_config
        if self.args.use_liger_kernel and _patched_forward(self.model) is not None:
            self.args.liger_kernel_config = {**(config or {}), **dict.fromkeys(_LIGER_LOSSES, False)}
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.liger_kernel_config = config

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        smoother = self.label_smoother
        forward = _patched_forward(self.model)
        if (
            forward is None
            or not is_stock_smoother(smoother)
            or "labels" not in inputs
            or self.compute_loss_func is not None
        ):
            return super().compute_loss(model, inputs, *args, **kwargs)
        assert smoother is not None
        # Trainer's smoothing does not read shift_labels.
        inputs = {name: value for name, value in inputs.items() if name != "shift_labels"}
        inputs["tkernels_smoothed"] = Smoothed(inputs["labels"], smoother.epsilon)
        vars(self)["label_smoother"] = functools.partial(_smoothed_loss, smoother, forward.spec.shifts_labels)
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self.label_smoother = smoother

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        forward = _patched_forward(self.model)
        # Not among the inputs, which a user's compute_loss or a wrapper of the model may take to be tensors.
        with nullcontext() if forward is None else forward.link.evaluating(prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """With `model_init`, every call of `train` builds a new model."""
        model = super().call_model_init(*args, **kwargs)
        api.patch(model, **self._tkernels_options)
        return model


def _patched_forward(model: Any) -> ModelForward | None:
    forward = override_of(api.unwrap(model))
    return forward if isinstance(forward, ModelForward) else None


def _smoothed_loss(
    smoother: LabelSmoother, shifts_labels: bool, output: Any, labels: Tensor, **arguments: Any
) -> Tensor:
    """Takes the smoother's place. A fused call has the summed loss, one for each of DataParallel's devices."""
    logits = output.get("logits") if isinstance(output, Mapping) else output[1]
    if logits is not None:
        # Trainer does not know a causal model by the name that FSDP2 gives it, and would not shift its labels.
        stock_loss: Tensor = smoother({"logits": logits}, labels, **{**arguments, "shift_labels": shifts_labels})
        return stock_loss
    total: Tensor = output[0].sum()
    count = arguments.get("num_items_in_batch")
    if count is None:
        count = ((labels[..., 1:] if shifts_labels else labels) != IGNORE_INDEX).sum()
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def is_stock_smoother(smoother: LabelSmoother | None) -> bool:
    return type(smoother) is LabelSmoother and smoother.ignore_index == IGNORE_INDEX


def require_stock_smoother(smoother: LabelSmoother) -> None:
    if not is_stock_smoother(smoother):
        raise NotFusableError("trainer.label_smoother is not Trainer's own, and needs the logits")


def _check_smoothing(trainer: Any, options: dict[str, Any]) -> None:
    if options.get("label_smoothing"):
        raise ValueError("label_smoothing must stay 0 for a trainer that has a label_smoothing_factor, which is fused")
    require_stock_smoother(trainer.label_smoother)
    model = api.unwrap(trainer.model)
    outer = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if outer is not model and not type(outer).__module__.startswith("peft."):
        raise NotFusableError(
            f"label_smoothing_factor smooths the logits of the {type(outer).__name__} around the model. To smooth the"
            " model's own loss, set the factor to 0 and call tk.patch(trainer, label_smoothing=...)"
        )
    # Trainer goes by the name of the class. FSDP2 makes a subclass, with a prefix.
    trainer_shifts = type(model).__name__.removeprefix("FSDP") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if api.spec_of(model).shifts_labels != trainer_shifts:
        who = "Trainer's smoothing does, and the model" if trainer_shifts else "the model does, and Trainer's smoothing"
        raise NotFusableError(
            f"{type(model).__name__} and label_smoothing_factor disagree on whether to shift the labels: {who} does"
            " not. To smooth the model's own loss, set the factor to 0 and call tk.patch(trainer, label_smoothing=...)"
        )


def _check_liger(trainer: Any) -> None:
    for name in _LIGER_LOSSES:
        if (trainer.args.liger_kernel_config or {}).get(name):
            raise NotFusableError(f"liger_kernel_config asks for Liger's {name}. Drop that entry")
    if getattr(api.unwrap(trainer.model).forward, "__module__", "").startswith("liger_kernel."):
        raise NotFusableError(f"Liger has already replaced its forward. {LIGER_ADVICE}")
