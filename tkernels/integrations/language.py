"""What the patches for transformers and TRL share: the ignored label, their errors, and a way into a trainer."""

import warnings

import torch

IGNORE_INDEX = -100
LIGER_ADVICE = (
    "To keep Liger's other kernels, call tk.patch(trainer) before training, or give Liger the option"
    ' {"fused_linear_cross_entropy": False}'
)
_STOCK_CLASS = "_tkernels_stock_class"


class NotFusableError(ValueError):
    def __str__(self) -> str:
        return f"tkernels cannot fuse this model's loss: {self.args[0]}"


class ObjectiveError(ValueError):
    def __str__(self) -> str:
        return f"tkernels cannot apply the label_smoothing or z_loss of the patch in this step: {self.args[0]}"


# Dynamo cannot trace a warning. Marked like this, it is given while the model is compiled.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_idle(reason: str) -> None:
    warnings.warn(f"tkernels saves nothing in this step: {reason}", stacklevel=1)


def insert_base(trainer: object, base: type) -> None:
    """Put `base` just below its own parent among the classes of this one trainer.

    A user's `compute_loss` then reaches it through `super()`, and one that does not call `super()` is left alone.
    """
    remove_base(trainer)
    stock = type(trainer)
    bases = (base,) if issubclass(base, stock) else (stock, base)
    trainer.__class__ = type(stock.__name__, bases, {_STOCK_CLASS: stock, "__module__": stock.__module__})


def remove_base(trainer: object) -> None:
    trainer.__class__ = vars(type(trainer)).get(_STOCK_CLASS, type(trainer))
