"""Put the patch on a detector, and take it off.

A patch is an attribute of one model, and two hooks. All are made of module-level names and hold no tensor, so the
model can still be pickled and copied, and its state_dict stays as it was.
"""

import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOS
from torchvision.models.detection.retinanet import RetinaNet
from torchvision.models.detection.ssd import SSD
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from tkernels import _migrations, _torch
from tkernels.integrations.torchvision.losses import (
    Target,
    anchored_loss,
    fcos_loss,
    is_stock,
    require_stock,
    require_supported,
)

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model) -> _Model:
    """Make this SSD, SSDLite, RetinaNet or FCOS compute its losses with tkernels, and return it.

    All but FCOS also match with tkernels. Settings such as thresholds, box weights and RetinaNet's box loss are read
    from the model at every step. Inference is untouched. Patching twice is the same as once. docs/detection.md lists
    the inputs on which the losses differ.

    A training step stops at a bad box or label, whether checks are on or off, and does not wait for the device.

    Raises:
        TypeError: For any other model.
        ValueError: For a matcher, a box coder, a box loss or an overridden method that tkernels cannot reproduce.
    """
    if not isinstance(model, (SSD, RetinaNet, FCOS)):
        raise TypeError(f"model must be a torchvision SSD, SSDLite, RetinaNet or FCOS; got {type(model).__name__}")
    if _patch_of(model) is None:
        require_stock("model", model, _stock_class(model), "compute_loss")
        require_supported(model)
        vars(model)["compute_loss"] = _Patch(model)
    return model


def unpatch(model: _Model) -> _Model:
    """Give the model its own losses back, and return it. A model without a patch is left as it is."""
    if (found := _patch_of(model)) is not None:
        for hook in found.hooks:
            hook.remove()
        del vars(model)["compute_loss"]
    return model


class _Patch:
    """Stands in for a model's `compute_loss`."""

    def __init__(self, model: Any) -> None:
        # Weak, so that deleting the model frees its memory at once.
        self.model = weakref.ref(model)
        self.add_hooks(model)

    def add_hooks(self, model: Any) -> None:
        self.hooks = [
            model.register_forward_pre_hook(_mark_targets, with_kwargs=True),
            model.transform.register_forward_hook(_hide_marked_targets),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return _migrations.versioned({**vars(self), "model": self.model()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.upgrade_detector_patch(self, {**state, "model": weakref.ref(state["model"])}))

    def hide_last(self, transform: nn.Module) -> None:
        """The model may have a new transform by now, or a hook on it that needs to see the targets."""
        if _torch.forward_hooks(transform)[-1:] != [_hide_marked_targets]:
            self.hooks.pop().remove()
            self.hooks.append(transform.register_forward_hook(_hide_marked_targets))

    def __call__(self, targets: Sequence[Target], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        model = self.model()
        targets = targets.targets if isinstance(targets, _Hidden) else targets
        if isinstance(model, FCOS):
            return fcos_loss(model, targets, *args, **kwargs)
        return anchored_loss(model, targets, *args, **kwargs)


class _Marked(list[Target]):
    """Targets on their way through a model's forward. Anyone else who calls its transform gets the usual result."""


class _Hidden(list[Target]):
    """A forward checks the boxes, and SSD's also matches them, in loops that wait for the device at each image.

    This list is empty, so those loops have nothing to do.
    """

    targets: list[Target]


def _mark_targets(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    found = _patch_of(model)
    targets = args[1] if len(args) > 1 else kwargs.get("targets")
    if found is None or targets is None or not model.training:
        return args, kwargs
    _require_corners(targets)
    # Another forward may have its own use for the targets.
    if not is_stock(model, _stock_class(model), "forward"):
        return args, kwargs
    found.hide_last(model.transform)
    if len(args) > 1:
        return (args[0], _Marked(targets), *args[2:]), kwargs
    return args, {**kwargs, "targets": _Marked(targets)}


def _hide_marked_targets(transform: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if not isinstance(args[-1] if args else None, _Marked):
        return output
    hidden = _Hidden()
    images, hidden.targets = output
    return images, hidden


def _stock_class(model: nn.Module) -> type:
    kinds: tuple[type, ...] = (SSD, FCOS, RetinaNet)
    return next(kind for kind in kinds if isinstance(model, kind))


def _patch_of(model: nn.Module) -> _Patch | None:
    found = vars(model).get("compute_loss")
    return found if isinstance(found, _Patch) else None


def _require_corners(targets: Any) -> None:
    """Before the transform, which drops the format that boxes declare. A subclass may take any kind of targets."""
    for image, target in enumerate(targets if isinstance(targets, (list, tuple)) else ()):
        boxes = target.get("boxes") if isinstance(target, dict) else None
        if isinstance(boxes, BoundingBoxes) and boxes.format != BoundingBoxFormat.XYXY:
            raise ValueError(
                f"targets[{image}]['boxes'] must have the format XYXY; got {boxes.format.name}."
                " Convert them with torchvision.transforms.v2.ConvertBoundingBoxFormat('XYXY')"
            )
