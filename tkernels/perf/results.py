"""What a benchmark run finds. docs/internals/formats.md describes the stored form."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tkernels import _stored
from tkernels._migrations import upgrade_results
from tkernels.catalog.spec import BUDGETED

VERSION = 2

OURS, EAGER, COMPILED = "tkernels", "eager", "torch.compile"
FORWARD, BOTH, FUSED = "forward", "forward+backward", "fused"


@dataclass(frozen=True)
class Spread:
    """Microseconds: the median, and the 20th and 80th percentiles."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Peaks:
    copy_gigabytes_per_second: float
    matmul_teraflops: float
    matmul_dtype: str = "bfloat16"


@dataclass(frozen=True)
class Counts:
    bytes: int
    distinct_bytes: int
    launches: int
    syncs: int
    matmul_flops: int = 0


@dataclass(frozen=True)
class Run:
    """One implementation on one set of passes. Unless its status is "ok", it has a note and no figures.

    `grad_errors` has each gradient's relative error against float64, by the kind of data and then by its argument.
    """

    implementation: str
    passes: str
    status: Literal["ok", "absent", "unsupported", "out of memory", "differs", "failed"] = "ok"
    note: str = ""
    peak_bytes: int | None = None
    counts: Counts | None = None
    device_us: Spread | None = None
    wall_us: Spread | None = None
    grad_errors: dict[str, dict[str, float]] | None = None

    @property
    def label(self) -> str:
        return f"{self.implementation} fused" if self.passes == FUSED else self.implementation

    @property
    def is_ours(self) -> bool:
        """The op as it is, in place, or within a budget."""
        return self.implementation.startswith((OURS, BUDGETED))

    @property
    def cost(self) -> float | None:
        """Bytes if counted, and device time if timed."""
        return self.counts.bytes if self.counts else self.device_us.median if self.device_us else None


@dataclass(frozen=True)
class Result:
    """One workload at one size. `min_traffic` is the least traffic for each set of passes.

    `sources` says where the kernels' configurations came from. `size` is the element count, unless it is None
    and that is the product of the shape. A count of a large shape has its kernels' bytes from the shape `few_rows`.
    The runs' `grad_errors` were measured at `error_shape`.
    """

    op: str
    case: str
    dtype: str
    shape: tuple[int, ...]
    min_traffic: dict[str, int]
    flops: int
    sources: list[str]
    runs: list[Run]
    size: int | None = None
    few_rows: tuple[int, ...] | None = None
    error_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.elements <= 0:
            raise ValueError(f"{self.workload} has no elements")
        for run in self.runs:
            if self.min_traffic.get(run.passes, 0) <= 0:
                raise ValueError(f"{self.workload} has no minimum traffic for the passes {run.passes!r}")

    @property
    def workload(self) -> str:
        return f"{self.op}: {self.case}, {self.dtype}"

    @property
    def elements(self) -> int:
        return math.prod(self.shape) if self.size is None else self.size

    @property
    def whole_runs(self) -> list[Run]:
        """The runs that did the op's whole job: with its gradient, if it has one."""
        return [
            run for run in self.runs if run.status == "ok" and (run.passes != FORWARD or BOTH not in self.min_traffic)
        ]

    def find(self, implementation: str, passes: str) -> Run | None:
        """Baselines have no fused pass, so their forward plus backward answers for it."""
        passes = BOTH if passes == FUSED and implementation != OURS else passes
        return next((run for run in self.runs if (run.implementation, run.passes) == (implementation, passes)), None)

    def gigabytes_per_second(self, run: Run) -> float | None:
        """Only the minimum traffic's bytes count, so that moving more than is needed never looks fast."""
        return self.min_traffic[run.passes] / run.device_us.median / 1e3 if run.device_us else None

    def matmuls(self, run: Run) -> float | None:
        """In units of one matmul of the hidden states with the head, whose three sizes are the shape."""
        counted = run.counts.matmul_flops if run.counts else 0
        return counted / (2 * math.prod(self.shape)) if counted else None

    def speedup(self, run: Run, over: str = EAGER) -> float | None:
        """A baseline that has no gradient is compared by its forward alone, which can only flatter it."""
        other = self.find(over, run.passes)
        if other and other.status == "unsupported":
            other = self.find(over, FORWARD)
        return other.cost / run.cost if other and other.cost and run.cost else None


@dataclass(frozen=True)
class Verdict:
    """A timed target beside the worst ratio that was measured for it, if any was, and the sizes that count in it."""

    goal: str
    wanted: float
    measured: float | None
    elements: list[int]


@dataclass(frozen=True)
class Report:
    """`gpu` is the one that was timed, or the one whose plans were counted. A whole run has `planned` results."""

    kind: Literal["counted", "timed"]
    gpu: str
    versions: dict[str, str]
    commit: str | None
    peaks: Peaks | None
    verdicts: list[Verdict]
    planned: int
    results: list[Result]

    def __post_init__(self) -> None:
        has_counts = any(run.counts for result in self.results for run in result.runs)
        has_times = any(run.device_us for result in self.results for run in result.runs)
        if (has_counts or not self.peaks) if self.kind == "timed" else (has_times or self.peaks):
            raise ValueError("a timed report has peaks and times, a counted one has counts, and none has both")

    @property
    def title(self) -> str:
        return "Counted, not timed" if self.kind == "counted" else f"Timed on {self.gpu}"

    @property
    def faults(self) -> list[str]:
        """A line for each run of ours that gave a wrong answer or an error. Work that does not fit is no fault."""
        return [
            f"{result.workload}, {run.implementation}, {run.passes}: {run.status}: {run.note}"
            for result in self.results
            for run in result.runs
            if run.is_ours and run.status in ("differs", "failed")
        ]

    def by_workload(self) -> dict[str, list[Result]]:
        """Each workload's results, from its smallest size to its largest."""
        workloads: dict[str, list[Result]] = {}
        for result in self.results:
            workloads.setdefault(result.workload, []).append(result)
        return {name: sorted(results, key=lambda result: result.elements) for name, results in workloads.items()}

    def save(self, path: Path) -> None:
        _stored.write(path, VERSION, self)

    @classmethod
    def load(cls, path: Path) -> "Report":
        """`path` is a results file, or the folder that holds one."""
        return _stored.load(path / "results.json" if path.is_dir() else path, VERSION, cls, [upgrade_results])
