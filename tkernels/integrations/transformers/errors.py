"""How the patch says that it cannot fuse, or that it has nothing to do."""

import warnings

import torch


class NotFusableError(ValueError):
    def __str__(self) -> str:
        return f"tkernels cannot fuse this model's loss: {self.args[0]}"


# Dynamo cannot trace a warning. Marked like this, it is given while the model is compiled.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_idle() -> None:
    warnings.warn(
        "tkernels saves nothing in this training step: the patched model's forward got no labels, so the logits are"
        " built in full. Trainer withholds the labels when it has label_smoothing_factor or compute_loss_func."
        " Pass labels to the model, or unpatch it.",
        stacklevel=1,
    )
