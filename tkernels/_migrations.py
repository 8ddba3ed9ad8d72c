"""All that tkernels knows about what earlier releases stored. tests/stored holds a sample of each.

Nothing here lets an old program run: a former module has only the names that a pickle may hold.
"""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

State = dict[str, Any]

# Of a pickled object's attributes. One that has no version is from before the third.
STATE_VERSION = 3
_VERSION_KEY = "_tkernels_version"

# By former module and name, where each is now.
MOVED = {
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
