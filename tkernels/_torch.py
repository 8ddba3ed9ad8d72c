"""Every private name of torch that tkernels uses. tests/test_torch_names.py says which one a new release has broken."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

F = TypeVar("F", bound=Callable[..., Any])


def assert_async(condition: Tensor, message: str) -> None:
    """On a GPU, the device asserts and the host does not wait."""
    torch._assert_async(condition, message)


def check_in_graph(condition: bool) -> None:
    torch._check(condition)


def disable_compiler(function: F) -> F:
    """As torch.compiler.disable, which would import the compiler, and so add seconds to `import tkernels`."""
    return cast(F, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, less the wrapper that serves torch.func and takes a call for each argument."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def in_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd passes such a tensor, which has no memory, for some gradients that it knows to be 0."""
    return tensor._is_zerotensor()


def is_legacy_batched(tensor: Tensor) -> bool:
    """A vectorised Jacobian batches `grad_output` in this way."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def process_group(name: str) -> "torch.distributed.ProcessGroup":
    """A registered op cannot take a group, so takes its name, as torch's own functional collectives do."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def gpu_sleep(cuda: Any, cycles: int) -> None:
    """`cuda` is torch.cuda, or what stands for it."""
    cuda._sleep(cycles)


def pack_hook() -> Callable[[Tensor], Any] | None:
    """The innermost hook on tensors that autograd saves."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


class Checkpoint(NamedTuple):
    """Two dictionaries to keep notes in: one that lasts as long as the checkpoint, and one for a recomputation."""

    notes: dict[str, Any]
    recomputation: dict[str, Any] | None


def running_checkpoint() -> Checkpoint | None:
    """Only its hook's closure knows which checkpoint is running, and in which of its two passes."""
    hook = pack_hook()
    if hook is None or getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    hook = inspect.unwrap(hook)
    enclosed = inspect.getclosurevars(hook).nonlocals
    if "frame" in enclosed:
        return Checkpoint(vars(enclosed["frame"]), None)
    if "target_frame_ref" in enclosed:
        frame = enclosed["target_frame_ref"]()
        return None if frame is None else Checkpoint(vars(frame), vars(hook))
    warnings.warn(
        f"tkernels cannot follow the checkpoints of torch {torch.__version__}: do not change its settings between "
        "a checkpointed forward and its backward",
        stacklevel=2,
    )
    return None
