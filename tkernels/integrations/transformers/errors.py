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
        "tkernels saves nothing in this step, which builds all logits with gradients on. A patched model fuses its loss"
        " only after model.train(), and when its forward gets labels. Trainer withholds them if it has"
        " compute_loss_func or label_smoothing_factor: in place of the latter, use patch(model, label_smoothing=...)."
        " To evaluate, use model.eval() and torch.no_grad().",
        stacklevel=1,
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_unregularised() -> None:
    warnings.warn(
        "tkernels leaves label_smoothing and z_loss out of this step, which has gradients on but is in evaluation mode."
        " To train, call model.train(). To evaluate, use torch.no_grad().",
        stacklevel=1,
    )
