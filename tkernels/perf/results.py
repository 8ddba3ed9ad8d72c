"""What a benchmark run finds. docs/performance.md describes the stored form."""

import dataclasses
import json
import math
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

VERSION = 1

AUTOGRAD = "tkernels"
FUSED = "tkernels.fused"
EAGER = "eager"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Counts:
    bytes: int
    distinct_bytes: int
    launches: int
    syncs: int
    peak_bytes: int


@dataclass(frozen=True)
class Times:
    """Microseconds: the median on the device, its 20th and 80th percentiles, and the mean on the host's clock."""

    device_us: float
    device_low_us: float
    device_high_us: float
    wall_us: float


@dataclass(frozen=True)
class Result:
    """One workload at one size, with the figures of each implementation."""

    op: str
    case: str
    dtype: str
    shape: tuple[int, ...]
    floor_bytes: int
    counted: dict[str, Counts] = dataclasses.field(default_factory=dict)
    timed: dict[str, Times] = dataclasses.field(default_factory=dict)

    @property
    def workload(self) -> str:
        return f"{self.op}: {self.case}, {self.dtype}"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def gigabytes_per_second(self, implementation: str) -> float:
        """Only the floor's bytes count, so that moving more than is needed never looks fast."""
        return self.floor_bytes / self.timed[implementation].device_us / 1e3


@dataclass(frozen=True)
class Report:
    """`gpu` is the one that was timed, or the one whose plans were counted."""

    kind: Literal["counted", "timed"]
    gpu: str
    versions: dict[str, str]
    copy_gigabytes_per_second: float | None
    results: list[Result]

    @property
    def title(self) -> str:
        return "Counted, not timed" if self.kind == "counted" else f"Timed on {self.gpu}"

    def by_workload(self) -> dict[str, list[Result]]:
        return {name: list(results) for name, results in groupby(self.results, lambda result: result.workload)}

    def save(self, path: Path) -> None:
        document = {"version": VERSION, **dataclasses.asdict(self)}
        path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
