"""Train torchvision's SSD, SSDLite and RetinaNet with tkernels' matching and losses.

A patch is an attribute of one model, and two hooks. All are made of module-level names and hold no tensor,
so the model can still be pickled and copied, and its state_dict stays as it was.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchvision.models.detection._utils import BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.retinanet import (
    RetinaNet,
    RetinaNetClassificationHead,
    RetinaNetHead,
    RetinaNetRegressionHead,
)
from torchvision.models.detection.ssd import SSD
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

import tkernels as tk

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)
_Target = dict[str, Tensor]

_BAD_BOXES = "the boxes of targets must be (x1, y1, x2, y2), finite, and have a positive width and height"
_BAD_LABELS = (
    "the labels of targets must be from 0 to below the class count."
    " tkernels.configure(check=True) names the label at fault"
)


def patch(model: _Model) -> _Model:
    """Make this SSD, SSDLite or RetinaNet match and compute its losses with tkernels, and return it.

    Thresholds, box weights and SSD's ratio of negatives are read from the model at every step. Inference is
    untouched. Patching twice is the same as once. docs/detection.md lists the inputs on which the losses differ.

    A training step stops at a bad box or label, whether checks are on or off, and does not wait for the device.

    Raises:
        TypeError: For any other model.
        ValueError: For a matcher, a box coder, a box loss or an overridden method that tkernels cannot reproduce.
    """
    if not isinstance(model, (SSD, RetinaNet)):
        raise TypeError(f"model must be a torchvision SSD, SSDLite or RetinaNet; got {type(model).__name__}")
    if _patch_of(model) is None:
        _require_stock("model", model, SSD if isinstance(model, SSD) else RetinaNet, "compute_loss")
        _matching(model)
        _loss_for(model)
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
        self.hooks: list[RemovableHandle] = []
        self.add_hooks(model)

    def add_hooks(self, model: Any) -> None:
        self.hooks.append(model.register_forward_pre_hook(_mark_targets, with_kwargs=True))
        self.hooks.append(model.transform.register_forward_hook(_hide_marked_targets))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": self.model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=weakref.ref(state["model"]))

    def hide_last(self, transform: nn.Module) -> None:
        """The model may have a new transform by now, or a hook on it that needs to see the targets."""
        if list(transform._forward_hooks.values())[-1:] != [_hide_marked_targets]:
            self.hooks.pop().remove()
            self.hooks.append(transform.register_forward_hook(_hide_marked_targets))

    def __call__(
        self,
        targets: Sequence[_Target],
        head_outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matched_idxs: list[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        # Older pickles of a RetinaNet have none, and while one loads, its model is not yet there to take them.
        if not self.hooks:
            self.add_hooks(self.model())
        truth = _truth_of(targets.targets if isinstance(targets, _Hidden) else targets)
        stacked, matching = torch.stack(anchors), _matching(self.model())
        # Whoever calls SSD's compute_loss may bring matches. Its forward brings none for hidden targets.
        matches = torch.stack(matched_idxs) if matched_idxs else tk.match_boxes(truth, stacked, **matching)
        predictions = head_outputs["cls_logits"], head_outputs["bbox_regression"]
        classification, regression = _loss_for(self.model())(*predictions, matches, truth, stacked)
        # After the losses, whose own checks, if they are on, can say more.
        _assert_sound(truth, predictions[0].shape[-1])
        # In each model's own order, for code that unpacks the values.
        if isinstance(self.model(), SSD):
            return {"bbox_regression": regression, "classification": classification}
        return {"classification": classification, "bbox_regression": regression}


class _Marked(list[_Target]):
    """Targets on their way through a model's forward. Anyone else who calls its transform gets the usual result."""


class _Hidden(list[_Target]):
    """A forward checks the boxes, and SSD's also matches them, in loops that wait for the device at each image.

    This list is empty, so those loops have nothing to do.
    """

    targets: list[_Target]


def _mark_targets(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    found, targets = _patch_of(model), args[1] if len(args) > 1 else kwargs.get("targets")
    if found is None or targets is None or not model.training:
        return args, kwargs
    _require_corners(targets)
    # Another forward may have its own use for the targets.
    if not _is_stock(model, SSD if isinstance(model, SSD) else RetinaNet, "forward"):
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


def _require_corners(targets: Any) -> None:
    """Before the transform, which drops the format that boxes declare. A subclass may take any kind of targets."""
    for image, target in enumerate(targets if isinstance(targets, (list, tuple)) else ()):
        boxes = target.get("boxes") if isinstance(target, dict) else None
        if isinstance(boxes, BoundingBoxes) and boxes.format != BoundingBoxFormat.XYXY:
            raise ValueError(
                f"targets[{image}]['boxes'] must have the format XYXY; got {boxes.format.name}."
                " Convert them with torchvision.transforms.v2.ConvertBoundingBoxFormat('XYXY')"
            )


def _truth_of(targets: Sequence[_Target]) -> tk.GroundTruth:
    boxes = [target["boxes"] for target in targets]
    # Datasets often give an image without boxes a placeholder label, which torchvision never reads.
    labels = [target["labels"] if len(target["boxes"]) else target["labels"].flatten()[:0] for target in targets]
    return tk.GroundTruth.from_lists(boxes, labels)


def _assert_sound(truth: tk.GroundTruth, classes: int) -> None:
    """With checks off, bad input only makes the losses NaN, and a training loop would go on into NaN weights."""
    sizes, labels = truth.boxes[:, 2:] - truth.boxes[:, :2], truth.labels.long()
    torch._assert_async(((sizes > 0) & (sizes < torch.inf)).all(), _BAD_BOXES)
    torch._assert_async(((labels >= 0) & (labels < classes)).all(), _BAD_LABELS)


def _patch_of(model: nn.Module) -> _Patch | None:
    found = vars(model).get("compute_loss")
    return found if isinstance(found, _Patch) else None


def _loss_for(model: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    """The loss with the model's present settings."""
    if isinstance(model, SSD):
        _require_stock("model", model, SSD, "forward")
        weights = _box_weights("model.box_coder", model.box_coder)
        return partial(tk.ssd_loss, negative_ratio=model.neg_to_pos_ratio, ceil_mode=True, box_weights=weights)

    _require_stock("model.head", model.head, RetinaNetHead, "compute_loss")
    classes, boxes = model.head.classification_head, model.head.regression_head
    _require_stock("model.head.classification_head", classes, RetinaNetClassificationHead, "compute_loss")
    _require_stock("model.head.regression_head", boxes, RetinaNetRegressionHead, "compute_loss")
    if boxes._loss_type != "l1":
        raise ValueError(f"model.head.regression_head._loss_type must be 'l1'; got {boxes._loss_type!r}")
    weights = _box_weights("model.head.regression_head.box_coder", boxes.box_coder)
    return partial(tk.retinanet_loss, box_weights=weights)


def _matching(model: Any) -> dict[str, Any]:
    matcher = model.proposal_matcher
    if type(matcher) is Matcher:
        rule = "low_quality" if matcher.allow_low_quality_matches else "threshold"
    elif type(matcher) is SSDMatcher and not matcher.allow_low_quality_matches:
        rule = "ssd"
    else:
        raise ValueError(f"model.proposal_matcher must be a stock Matcher or SSDMatcher; got {type(matcher).__name__}")
    if isinstance(model, SSD) and matcher.low_threshold != matcher.high_threshold:
        # The stock loss would mine the ignored anchors as negatives.
        raise ValueError(
            f"model.proposal_matcher.low_threshold must equal high_threshold, {matcher.high_threshold}, in an SSD; "
            f"got {matcher.low_threshold}"
        )
    return {"rule": rule, "threshold": matcher.high_threshold, "background_threshold": matcher.low_threshold}


def _box_weights(name: str, coder: Any) -> tuple[float, ...]:
    if type(coder) is not BoxCoder:
        raise ValueError(f"{name} must be a stock BoxCoder; got {type(coder).__name__}")
    return tuple(coder.weights)


def _is_stock(owner: object, stock: type, method: str) -> bool:
    # Not through the bound method, whose __func__ torch.compile does not see.
    if method not in owner.__dict__ and getattr(type(owner), method, None) is getattr(stock, method):
        return True
    function: Any = getattr(getattr(owner, method, None), "__func__", None)
    # accelerate wraps a forward in autocast, which changes nothing that matters here.
    return inspect.unwrap(function) is getattr(stock, method)


def _require_stock(name: str, owner: object, stock: type, method: str) -> None:
    if not _is_stock(owner, stock, method):
        raise ValueError(f"{name}.{method} must be {stock.__name__}'s own; this {type(owner).__name__} has another")
