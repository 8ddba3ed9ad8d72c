"""How the patch says that it cannot fuse, that it has nothing to do, or that a step would lack its options."""

import warnings

import torch

LIGER_ADVICE = (
    'To keep Liger\'s other kernels, give Trainer liger_kernel_config={"fused_linear_cross_entropy": False}, or give'
    " Liger that option"
)


class NotFusableError(ValueError):
    def __str__(self) -> str:
        return f"tkernels cannot fuse this model's loss: {self.args[0]}"


class ObjectiveError(ValueError):
    def __str__(self) -> str:
        return f"tkernels cannot apply the label_smoothing or z_loss of patch(model) in this step: {self.args[0]}"


# Dynamo cannot trace a warning. Marked like this, it is given while the model is compiled.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_idle(reason: str) -> None:
    warnings.warn(f"tkernels saves nothing in this step: {reason}", stacklevel=1)
