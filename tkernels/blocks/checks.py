"""Stop the step on bad data, without a word to the host.

A failed assertion ends the CUDA context, as torch's own do. So only what no valid batch can hold may fail one: never
a model's NaN, nor anything at an ignored token or under a weight of 0.
"""

from torch import Tensor

from tkernels._triton import tl, triton
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import Problem
from tkernels.launcher.tilings import config

BAD_LABEL = tl.constexpr("tkernels: a label is outside the classes, and is not ignore_index")


@triton.jit
def stop_if(bad, MESSAGE: tl.constexpr):
    """A thread joins its lanes and branches once. Mask `bad`, as lanes past the end hold anything."""
    tl.device_assert(~bad, MESSAGE)


@triton.jit
def check_normalizer(normalizer, checked):
    value = tl.load(normalizer)
    wide = value.to(tl.float64)
    stop_if(~((wide >= 0) & (wide < float("inf"))), "tkernels: normalizer must be finite and not negative")
    tl.store(checked, value)


CHECK_NORMALIZER = Kernel(
    check_normalizer, Tiling([config(1), config(2)], lambda problem, gpu: config(1), lambda problem, config, gpu: (1,))
)


def launch_check_normalizer(normalizer: Tensor, checked: Tensor) -> None:
    plan = plan_on(CHECK_NORMALIZER, Problem((1,), normalizer.dtype), normalizer.device)
    launch_kernel(CHECK_NORMALIZER, plan, normalizer.device, normalizer=normalizer, checked=checked)
