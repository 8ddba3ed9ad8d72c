"""Make memory that a kernel forgot to write show in its result."""

import math
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from tkernels.launcher.replay import ALLOCATIONS
from tkernels.offline.torch_model import name_of


class PoisonedMemory(TorchDispatchMode):
    """Fills what `torch.empty` gives. A caching allocator often hands out the right answer of an earlier call."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if name_of(op) in ALLOCATIONS:
            result.fill_(math.nan if result.is_floating_point() else 0x55)
        return result
