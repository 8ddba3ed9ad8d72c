"""Make a checkpoint's recomputation choose as its forward did.

It runs in the backward, when a `with configure(...)` block may have ended. Another backend would then fill the
forward's graph with tensors that mean something else, and torch notices only if their shapes differ.
"""

import inspect

import torch


def as_in_forward(setting: str, choice: bool) -> bool:
    """`choice`, which a checkpointed forward notes down, and which its recomputation replaces with that note."""
    if torch.compiler.is_compiling():
        return choice
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return choice
    # Only the hooks know which checkpoint is running, and in which of its two passes.
    pack, notes = inspect.unwrap(hooks[0]), f"_tkernels_{setting}"
    enclosed = inspect.getclosurevars(pack).nonlocals
    if "frame" in enclosed:
        vars(enclosed["frame"]).setdefault(notes, []).append(choice)
        return choice
    if "target_frame_ref" not in enclosed:
        return choice
    replay = vars(pack).setdefault(notes, iter(getattr(enclosed["target_frame_ref"](), notes, ())))
    return bool(next(replay, choice))
