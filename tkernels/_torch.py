"""Every private name of torch that tkernels uses. tests/test_torch_names.py says which one a new release has broken."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "register_pytree_node", "tree_leaves", "tree_map_only"]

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


# The method of a module by which DataParallel copies it for a device.
REPLICATE = "_replicate_for_data_parallel"


class ModuleTables(NamedTuple):
    """A module's own dictionaries. The public iterators leave out None, and a second name for one value."""

    children: dict[str, nn.Module | None]
    parameters: dict[str, Any]
    buffers: dict[str, Tensor | None]


def tables_of(module: nn.Module) -> ModuleTables:
    return ModuleTables(module._modules, module._parameters, module._buffers)


def bare_copy(module: nn.Module) -> nn.Module:
    """A shallow copy in training mode, with tables of its own, and without children, hooks or a compiled call."""
    twin = object.__new__(type(module))
    fresh = {**vars(nn.Module()), "_parameters": dict(module._parameters), "_buffers": dict(module._buffers)}
    vars(twin).update({**vars(module), **fresh, "_compiled_call_impl": None})
    return twin


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def has_backward_hooks(module: nn.Module) -> bool:
    return len(module._backward_hooks) > 0 or len(module._backward_pre_hooks) > 0


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """In the order in which they run."""
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: nn.Module) -> dict[Any, Callable[..., Any]]:
    """The module's own dictionary of them."""
    return module._forward_pre_hooks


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
