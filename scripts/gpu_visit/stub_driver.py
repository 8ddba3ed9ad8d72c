"""A Triton driver that launches nothing, so that the real launch path can run without a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from tkernels.offline.compiler import TARGETS


class StubDriver:
    """`launched` collects each launch's binary, grid, stream, warp count and arguments."""

    def __init__(self) -> None:
        self.device = 0
        self.launched: list[tuple[str, tuple[int, int, int], str, int, tuple[Any, ...]]] = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda name, *rest: (name, name, 32, 0, 1024),
            unload_module=lambda module: None,
        )

    @contextmanager
    def switch_to(self, device: int) -> Iterator[None]:
        previous = self.device
        self.device = device
        yield
        self.device = previous

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> str:
        return f"stream of {device}"

    def get_current_target(self) -> Any:
        return TARGETS["sm_90"].gpu

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, stream: str, *rest: Any) -> None:
            # The function, two kinds of metadata and two hooks come before the kernel's own arguments.
            self.launched.append((metadata.hash, (x, y, z), stream, metadata.num_warps, rest[5:]))

        return launch
