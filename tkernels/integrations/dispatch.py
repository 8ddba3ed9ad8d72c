"""`tk.patch` and `tk.unpatch`, which choose an integration by what they are given."""

import importlib
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

_Thing = TypeVar("_Thing")


def patch(thing: _Thing, **options: Any) -> _Thing:
    """Make a trainer or a model compute its loss with tkernels. It is changed in place, and returned.

    Only the library that `thing` comes from is imported. Patching again replaces the options. A Trainer whose model
    is already patched starts from that model's options.

    Args:
        thing: A trainer of transformers or TRL; a language model or a DETR of transformers, or a wrapper of one; or a
            detector of torchvision. Prefer the trainer to its model: its label smoothing and evaluation are then fused
            too.
        options: Those of `tkernels.integrations.transformers.patch` for a language model or its `Trainer`, and
            `memory_budget` for a trainer of TRL.

    Raises:
        TypeError: `thing` is none of those, or does not take an option.
        ValueError: Its loss cannot be fused. The message names the cause, and nothing has been changed.
    """
    _integration_for(thing).patch(thing, **options)
    return thing


def unpatch(thing: _Thing) -> _Thing:
    """Undo `patch`, and return `thing`. A trainer or a model that is not patched stays as it is."""
    _integration_for(thing).unpatch(thing)
    return thing


def _integration_for(thing: object) -> ModuleType:
    """A module with `patch(thing, **options)` and `unpatch(thing)`. Each imports its library, so it loads late."""
    return importlib.import_module(f"tkernels.integrations.{_integration_name(thing)}")


def _integration_name(thing: object) -> str:
    if _is_a(thing, "transformers", "Trainer"):
        return "trl.trainer" if _is_a(thing, "trl") else "transformers.trainer"
    if isinstance(thing, nn.Module):
        if _is_a(thing, "torchvision"):
            return "torchvision"
        if any(_is_a(module, "transformers", "PreTrainedModel") for module in thing.modules()):
            return "transformers"
    raise TypeError(
        "thing must be a trainer of transformers or TRL, a model of transformers or a wrapper of one, or a detector of"
        f" torchvision; got {type(thing).__name__}. In a model of your own, use tk.nn.LMHead or a loss of tk.nn"
    )


def _is_a(thing: object, library: str, name: str | None = None) -> bool:
    """Whether it inherits from that class of the library, or from any. By name, as the library may not be installed."""
    return any(
        kind.__module__.partition(".")[0] == library and name in (None, kind.__name__) for kind in type(thing).__mro__
    )
