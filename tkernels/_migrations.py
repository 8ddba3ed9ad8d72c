"""All that tkernels knows about what earlier releases stored. tests/stored holds a sample of each.

Nothing here lets an old program run: a former module has only the names that a pickle may hold.
"""

import pkgutil
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tkernels import _torch

State = dict[str, Any]

# Of a pickled object's attributes. One that has no version is from before the third.
STATE_VERSION = 3
_VERSION_KEY = "_tkernels_version"
_TORCHVISION = "tkernels.integrations.torchvision"
_TRANSFORMERS = "tkernels.integrations.transformers"

# By former module and name, where each is now.
MOVED = {
    _TORCHVISION: {name: f"{_TORCHVISION}.api:{name}" for name in ("_Patch", "_mark_targets", "_hide_marked_targets")},
    f"{_TRANSFORMERS}.options": {"Options": f"{_TRANSFORMERS}.step:Options"},
    f"{_TRANSFORMERS}.recipe": {"Recipe": f"{_TRANSFORMERS}.spec:HeadSpec"},
    f"{_TRANSFORMERS}.trl_notice": {"notice_trl": f"{__name__}:former_backbone_hook"},
    "tkernels.ops.detection.api": {"DetectionLoss": "tkernels.records:DetectionLoss"},
    "tkernels.ops.detection.modules": {"RetinaNetLoss": "tkernels.nn:RetinaNetLoss", "SSDLoss": "tkernels.nn:SSDLoss"},
    "tkernels.ops.detection.truth": {"GroundTruth": "tkernels.records:GroundTruth"},
    "tkernels.ops.distill.teachers": {
        "LinearTeacher": "tkernels.records:LinearTeacher",
        "TopKTeacher": "tkernels.records:TopKTeacher",
    },
    "tkernels.ops.linear_cross_entropy.api": {"linear_cross_entropy": "tkernels:linear_cross_entropy"},
    "tkernels.ops.sharded.api": {
        "cross_entropy": "tkernels.distributed:cross_entropy",
        "linear_cross_entropy": "tkernels.distributed:linear_cross_entropy",
        "linear_token_stats": "tkernels.distributed:linear_token_stats",
    },
    "tkernels.ops.token_stats.options": {"TokenStats": "tkernels.records:TokenStats"},
}


def former_names(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. One that `import tkernels` does not load, and that still exists, sets it itself."""

    def find(name: str) -> Any:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[module][name])

    return find


def install() -> None:
    """Once the ops are loaded, let an unpickler find what has moved."""
    # Python asks for a module's package first.
    sys.modules["tkernels.ops.linear_cross_entropy"] = ModuleType("tkernels.ops.linear_cross_entropy")
    for module, names in MOVED.items():
        if module == _TORCHVISION:
            continue
        vars(sys.modules.setdefault(module, ModuleType(module)))["__getattr__"] = former_names(module)
        # By default torch.load takes only listed classes, and goes by the name in the file, which a user cannot know.
        for name, place in names.items():
            if place.startswith("tkernels.records:"):
                record = pkgutil.resolve_name(place)
                torch.serialization.add_safe_globals([record, (record, f"{module}.{name}")])


def versioned(state: State) -> State:
    return {**state, _VERSION_KEY: STATE_VERSION}


def _split_version(state: State) -> tuple[int, State]:
    state = dict(state)
    version = state.pop(_VERSION_KEY, 2)
    if version > STATE_VERSION:
        raise ValueError(f"this was pickled by a later release of tkernels, as version {version}; upgrade to load it")
    return version, state


def upgrade_loss(kind: type, state: State) -> State:
    """The attributes of a module of `tkernels.nn`."""
    version, state = _split_version(state)
    if version > 2:
        return state
    bases = {base.__name__ for base in kind.__mro__ if base.__module__ == "tkernels.nn"}
    if "LinearCrossEntropyLoss" in bases:
        state = {"stats": (), "logits_dtype": None, **state}
    if "RetinaNetLoss" in bases:
        state = {"box_loss": "l1", **state}
    # These two options were taken, and dropped, where they are now refused.
    if bases & {"DistillLoss", "LinearDistillLoss"} and state["divergence"] != "jsd":
        state["beta"] = None
    if bases & {"RetinaNetLoss", "SSDLoss"} and state["rule"] == "bipartite":
        state["threshold"] = 0.5
    return state


def upgrade_forward(kind: type, state: State) -> State:
    """The attributes of a patched language model's forward, or of its head's."""
    version, state = _split_version(state)
    if version > 2:
        return state
    state["link"] = pkgutil.resolve_name(f"{_TRANSFORMERS}.forwards:Link")()
    if kind.__name__ == "ModelForward":
        options = vars(state.pop("_options")) if "_options" in state else {}
        state["options"] = pkgutil.resolve_name(f"{_TRANSFORMERS}.step:Options")(**options)
        spec = state["spec"] = state.pop("_recipe")
        spec.__dict__ = {"drops_ignored": False, "bias_name": None, **vars(spec)}
    return state


def former_backbone_hook(backbone: torch.nn.Module, args: tuple[Any, ...]) -> None:
    """It lies under a key of its own, without a handle, and has no way to its model."""
    forwards = pkgutil.resolve_name(f"{_TRANSFORMERS}.forwards")
    forwards.BackboneWatch(forwards.Link())(backbone, args)


def remove_former_backbone_hook(module: torch.nn.Module) -> None:
    _torch.forward_pre_hooks(module).pop("tkernels", None)


def upgrade_detector_patch(patch: Any, state: State) -> State:
    """The attributes of a torchvision model's patch, whose `model` is a weak reference.

    The first release gave a RetinaNet no hooks, and a model that is still loading cannot take any. So they are added
    when the patch first asks for its model.
    """
    _, state = _split_version(state)
    if state["hooks"]:
        return state
    model = state["model"]
    weak_patch: Any = weakref.proxy(patch)

    def repair() -> Any:
        weak_patch.model = model
        weak_patch.add_hooks(model())
        return model()

    return {**state, "model": repair}


def upgrade_results(report: State) -> State:
    """A results.json, from version 1 to 2."""
    peaks = report.pop("ceilings")
    report["peaks"] = None if peaks is None else {"matmul_dtype": "bfloat16", **peaks}
    for result in report["results"]:
        result["min_traffic"] = result.pop("floor_bytes")
        for counts in filter(None, (run["counts"] for run in result["runs"])):
            counts["matmul_flops"] = counts.pop("product_flops", 0)
    return report


def upgrade_sweep(record: State) -> State:
    """A sweep's record, from version 1 to 2."""
    return {"skipped": [], **record}
