"""Replace the forward of one module instance, in a way that survives what is done to modules."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from tkernels import _migrations
from tkernels._torch import REPLICATE

_HANDLE = "_tkernels_override"
_WRAPPED = "_tkernels_wrapped"


class Override:
    """The base of a callable that takes the place of `module.forward`.

    A hook would not do: it misses direct calls of `forward`, and cannot keep the real one from running.
    """

    def __init__(self, module: nn.Module) -> None:
        # Weak, so that deleting a model or a DataParallel replica frees its memory at once.
        self._module = weakref.ref(module)
        self._replaced = replaced_forward(module)
        self.active = True

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("the module of this patched forward has been deleted")
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath. Under this name it also gives Trainer and `generate` the signature."""
        return self._replaced or type(self.module).forward.__get__(self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """This forward as a function of its module, which accelerate wraps in autocast and binds as a method.

        Without one it wraps this object in a closure, and a deep copy of the model would run the original's weights.
        """
        wrapped = vars(self.module).setdefault(_WRAPPED, [])
        if self not in wrapped:
            wrapped.append(self)
        # By position, since a later patch puts another override on top, which calls this one.
        position = wrapped.index(self)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[_WRAPPED][position](*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.module).forward)
        return forward

    def run_stock(self, *args: Any, **kwargs: Any) -> Any:
        if self._replaced is not None:
            return self._replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def install(self) -> None:
        vars(self.module).update({_slot(self.module): self, _HANDLE: self, REPLICATE: self._replicate})

    def remove(self) -> None:
        # A wrapper that was put on top, such as accelerate's autocast, goes on calling this one.
        self.active = False
        attributes = vars(self.module)
        slot = _slot(self.module)
        del attributes[_HANDLE], attributes[REPLICATE]
        if attributes.get(slot) is self:
            if self._replaced is None and slot == "forward":
                del attributes[slot]
            else:
                attributes[slot] = self.__wrapped__

    def _replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and the copy of this one would run the original."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        override = copy.copy(self)
        override._module = weakref.ref(replica)
        override.install()
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return _migrations.versioned({**vars(self), "_module": self.module})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.upgrade_forward(type(self), state)
        vars(self).update(state, _module=weakref.ref(state["_module"]))


def override_of(module: nn.Module) -> Override | None:
    return getattr(module, _HANDLE) if _HANDLE in module.__dict__ else None


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What this instance runs in place of its class's forward, apart from an override."""
    forward: Callable[..., Any] | None = vars(module).get(_slot(module))
    if isinstance(forward, Override):
        return forward._replaced
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def _slot(module: nn.Module) -> str:
    # With a device map, accelerate moves inputs and weights in `forward` and keeps the real one under this name.
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
