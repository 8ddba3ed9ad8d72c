"""What a sweep finds. docs/internals/formats.md describes the stored form."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tkernels import _stored
from tkernels._migrations import upgrade_sweep
from tkernels.launcher.tables import Key
from tkernels.perf.results import Spread

VERSION = 2

Status = Literal["not reached", "does not compile", "too large", "spills", "screened", "crashed", "wrong", "timed"]


@dataclass
class Candidate:
    """`status` is the last stage that it passed, or the reason that it fell."""

    config: dict[str, int]
    status: Status = "not reached"
    note: str = ""
    registers: int | None = None
    shared_bytes: int | None = None
    device_us: Spread | None = None

    @property
    def name(self) -> str:
        defaults = {"num_ctas": 1, "num_stages": 1}
        return " ".join(f"{name}={value}" for name, value in self.config.items() if defaults.get(name) != value)

    def become(self, screened: "Candidate") -> None:
        """Take over what a copy learnt, perhaps in another process, and keep this one's place in its outcome."""
        vars(self).update(vars(screened))


@dataclass
class Outcome:
    """The sweep of one table key. The first candidate is the heuristic's, and `winner` indexes them."""

    kernel: str
    fingerprint: str
    triton: str
    dtype: str
    variant: str
    bucket: tuple[int, ...]
    candidates: list[Candidate]
    winner: int | None = None

    @property
    def key(self) -> Key:
        return Key(self.kernel, self.fingerprint, self.triton, self.dtype, self.variant, self.bucket)

    @property
    def gain(self) -> float | None:
        """The heuristic's time over the winner's."""
        if self.winner is None:
            return None
        heuristic, best = self.candidates[0].device_us, self.candidates[self.winner].device_us
        return heuristic.median / best.median if heuristic and best else None

    @property
    def progress(self) -> tuple[bool, int]:
        """Whether anything was timed, or else how many candidates were screened."""
        if any(candidate.device_us for candidate in self.candidates):
            return True, 0
        return False, sum(candidate.status != "not reached" for candidate in self.candidates)

    @property
    def complete(self) -> bool:
        return all(candidate.status not in ("not reached", "screened") for candidate in self.candidates)

    def table_entry(self) -> dict[str, Any]:
        assert self.winner is not None
        return {
            **self.key._asdict(),
            "config": self.candidates[self.winner].config,
            "gain": self.gain,
            "complete": self.complete,
        }


@dataclass
class Record:
    """`gpu` is None for a screening. `table` is the cache's file of winners, if they could be stored.

    `skipped` has a line for each job that was too large for the device.
    """

    gpu: str | None
    target: str
    versions: dict[str, str]
    commit: str | None
    table: str | None
    outcomes: list[Outcome]
    skipped: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"Timed on {self.gpu}" if self.gpu else f"Screened for {self.target}, not timed"

    def after(self, earlier: "Record | None") -> "Record":
        """With what an `earlier` sweep for this GPU found, for each key on which that one got further."""
        outcomes = {outcome.key: outcome for outcome in self.outcomes}
        if earlier and (earlier.gpu, earlier.target) == (self.gpu, self.target):
            for old in earlier.outcomes:
                if old.key not in outcomes or old.progress > outcomes[old.key].progress:
                    outcomes[old.key] = old
        return replace(self, outcomes=list(outcomes.values()))

    def save(self, path: Path) -> None:
        _stored.write(path, VERSION, self)

    @classmethod
    def load(cls, path: Path) -> "Record":
        return _stored.load(path, VERSION, cls, [upgrade_sweep])
