"""What to tune: from a TOML recipe, or from the ops' own workloads."""

import math
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tkernels._settings import configure
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import DTYPES, Arguments, Op, Sampler, Shape

VERSION = 1
# Elements: within the L2 cache, and far past it.
DEFAULT_SIZES = (2**26, 2**20)
_KEYS = ("ops", "cases", "dtypes", "shapes")


class Job(NamedTuple):
    """One call of an op, by names, so that it can be sent to a worker."""

    op: str
    case: str
    dtype: torch.dtype
    shape: Shape

    def arguments(self, device: torch.device | str) -> Arguments:
        return OPS[self.op].cases[self.case].make(Sampler(self.dtype, device), self.shape)


def default_jobs(names: Sequence[str]) -> list[Job]:
    ops = [OPS[_choice("op", name, OPS)] for name in names or OPS]
    return [Job(op.name, w.case, w.dtype, w.shape(size)) for size in DEFAULT_SIZES for op in ops for w in op.workloads]


def load(path: Path, names: Sequence[str] = ()) -> list[Job]:
    """The recipe's jobs, or just those for the ops `names`."""
    wanted = {_choice("op", name, OPS) for name in names}
    try:
        jobs = list(_jobs(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except OSError as error:
        raise ValueError(f"cannot read the recipe {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: a recipe must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: not valid TOML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if missing := wanted - {job.op for job in jobs}:
        raise ValueError(f"{path} has no sweep for {', '.join(sorted(missing))}")
    return [job for job in jobs if job.op in wanted or not wanted]


def _jobs(document: Mapping[str, Any]) -> Iterator[Job]:
    top = _table(document, ("version", "sweep", *_KEYS))
    if (version := top.pop("version", VERSION)) != VERSION:
        raise ValueError(f"'version' is {version!r}, and this release reads {VERSION}")
    sweeps = _many("sweep", top.pop("sweep", {}))
    for number, sweep in enumerate(sweeps, start=1):
        try:
            # What stands at the top of the file is a default for every sweep.
            yield from _sweep_jobs(top | _table(sweep, _KEYS))
        except ValueError as error:
            raise ValueError(f"sweep {number}: {error}" if len(sweeps) > 1 else str(error)) from None


def _sweep_jobs(sweep: Mapping[str, Any]) -> Iterator[Job]:
    if "ops" not in sweep:
        raise ValueError(f"'ops' is missing; it lists some of {', '.join(map(repr, OPS))}")
    for op in (OPS[name] for name in _choices("ops", sweep["ops"], OPS)):
        dtypes = [DTYPES[name] for name in _choices("dtypes", sweep.get("dtypes", "float32"), DTYPES)]
        for case in _choices("cases", sweep.get("cases", next(iter(op.cases))), op.cases):
            shapes = _shapes(op, _many("shapes", sweep.get("shapes", _default_shapes(op, case))))
            yield from (_tried(Job(op.name, case, dtype, shape)) for shape in shapes for dtype in dtypes)


def _default_shapes(op: Op, case: str) -> list[list[int]]:
    for workload in op.workloads:
        if workload.case == case:
            return [list(workload.shape(size)) for size in DEFAULT_SIZES]
    inner = op.cases[case].shape[1:]
    return [[size // math.prod(inner), *inner] for size in DEFAULT_SIZES]


def _tried(job: Job) -> Job:
    """A case may need more of a shape than its op does, such as an axis to average over."""
    try:
        with configure(backend="triton", check=False):
            OPS[job.op].function(**job.arguments("meta"))
    except (ValueError, IndexError) as error:
        raise ValueError(f"{list(job.shape)} in 'shapes' does not suit the case {job.case!r}: {error}") from None
    return job


def _shapes(op: Op, given: list[Any]) -> list[Shape]:
    if len(given) > 1 and all(type(size) is int for size in given):
        raise ValueError(f"'shapes' is ambiguous: write {[given]} for one shape, or {[[n] for n in given]} for several")
    return [_shape(op, shape) for shape in given]


def _shape(op: Op, given: Any) -> Shape:
    sizes = given if isinstance(given, list) else [given]
    if not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"'shapes' holds positive whole numbers, as in [[4096, 1000], [65536, 10]]; got {given!r}")
    op.require_shape("a shape in 'shapes'", sizes)
    return tuple(sizes)


def _table(given: Any, keys: Sequence[str]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"'sweep' must be a table, under a line [[sweep]]; got {given!r}")
    return {_choice("key", key, keys): value for key, value in given.items()}


def _many(key: str, given: Any) -> list[Any]:
    if given == []:
        raise ValueError(f"{key!r} is empty")
    return given if isinstance(given, list) else [given]


def _choices(key: str, given: Any, allowed: Collection[str]) -> list[str]:
    return [_choice(f"value in {key!r},", value, allowed) for value in _many(key, given)]


def _choice(what: str, given: Any, allowed: Collection[str]) -> str:
    name = str(given).strip().lower()
    if name not in allowed:
        raise ValueError(f"unknown {what} {given!r}; the known ones are {', '.join(map(repr, allowed))}")
    return name
