from torch import Tensor

from tkernels.frames.rows.batch import Batch
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.plan import Problem
from tkernels.ops.cross_entropy.api import CROSS_ENTROPY
from tkernels.ops.linear_cross_entropy.kernels import ONE_SWEEP


def launch(batch: Batch, losses: Tensor, factors: Tensor) -> None:
    logits, seen = batch.logits, CROSS_ENTROPY.launches.describe(batch)
    plan = plan_on(ONE_SWEEP, Problem(seen.matrix.shape, logits.dtype, seen.variant), logits.device)
    arguments = {name: seen.arguments[name] for name in ("reads", "matrix", "n0", "n1", "divisor")}
    launch_kernel(ONE_SWEEP, plan, logits.device, **arguments, losses=losses, factors=factors, LAYOUT=seen.layout)
