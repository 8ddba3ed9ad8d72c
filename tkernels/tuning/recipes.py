"""What to tune: from a TOML recipe, or from the ops' own workloads."""

import json
import math
import os
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tkernels._settings import choose, configure
from tkernels.catalog import OPS
from tkernels.catalog.spec import DTYPES, Arguments, Op, Options, Sampler, Shape, Workload, dtype_name
from tkernels.offline.compiler import Target

# Version 2 added "options" and "frozen".
VERSIONS = (1, 2)
HEADER = f"# Recorded by tkernels.tuning.recording\nversion = {VERSIONS[-1]}\n"
# Elements: within the L2 cache, and far past it.
DEFAULT_SIZES = (2**26, 2**20)
_KEYS = ("ops", "cases", "dtypes", "shapes", "options", "frozen")


class Job(NamedTuple):
    """One call of an op, by names, so that it can be sent to a worker. Jobs of an earlier `turn` are tuned first."""

    op: str
    case: str
    dtype: torch.dtype
    shape: Shape
    options: Options = ()
    frozen: tuple[str, ...] = ()
    turn: int = 0

    @property
    def spec(self) -> Op:
        return OPS[self.op].with_frozen(self.frozen)

    @property
    def workload(self) -> Workload:
        words = [self.case, *(f"{name}={value}" for name, value in self.options), *(f"frozen {x}" for x in self.frozen)]
        return Workload(self.case, self.dtype, lambda _: self.shape, title=", ".join(words), options=self.options)

    def arguments(self, device: torch.device | str) -> Arguments:
        return OPS[self.op].make(self.case, Sampler(self.dtype, device), self.shape, self.options)


def choose_jobs(
    names: Sequence[str], recipe: Path | None, shapes: Sequence[Shape], dtypes: Sequence[str], cases: Sequence[str]
) -> list[Job]:
    """From a recipe, from the last three as from a recipe's keys, or else the ops' own workloads."""
    sweep = {"shapes": [list(shape) for shape in shapes], "dtypes": [*dtypes], "cases": [*cases]}
    if not (given := {key: values for key, values in sweep.items() if values}):
        return default_jobs(names) if recipe is None else load(recipe, names)
    if recipe is not None:
        raise ValueError("a recipe has its own shapes, types and cases, so it takes no others beside it")
    if not names and (shapes or cases):
        raise ValueError("a shape or a case needs the name of its op")
    return list(_sweep_jobs(given | {"ops": [_choice("op", name, OPS) for name in names or OPS]}))


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """Each call once, whatever its turn."""
    return list(dict.fromkeys(job._replace(turn=0) for job in jobs))


def in_own_half_type(jobs: Iterable[Job], target: Target) -> list[Job]:
    """For jobs whose type no user chose."""
    half = torch.bfloat16 if target.has_bfloat16 else torch.float16
    return [job._replace(dtype=half) if job.dtype == torch.bfloat16 else job for job in jobs]


def is_option(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(type(item) in (bool, int, float, str) for item in items)


def add(path: Path, jobs: Iterable[Job]) -> None:
    """Append the jobs that the recipe at `path` lacks, or start one. What is in it stays, byte for byte."""
    text, known = (path.read_bytes(), load(path)) if path.exists() else (HEADER.encode(), [])
    new = distinct([*known, *jobs])[len(distinct(known)) :]
    # A reader, such as another rank, sees the old file or the new one.
    draft = path.resolve().with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text + _as_sweeps(new).encode())
        if not _holds(draft, [*known, *new]):
            raise ValueError(
                f"adding a [[sweep]] to {path} would change what it or the sweep means; choose another name"
            )
        draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


def _holds(path: Path, jobs: Iterable[Job]) -> bool:
    """It may not, since the keys at the top of a file are either its only sweep or the defaults of all."""
    try:
        return distinct(load(path)) == distinct(jobs)
    except ValueError:
        return False


def _as_sweeps(jobs: Iterable[Job]) -> str:
    """These values are written alike in JSON and in TOML."""
    lines = []
    for job in jobs:
        keys = {"ops": job.op, "cases": job.case, "dtypes": dtype_name(job.dtype), "shapes": [job.shape]}
        lines += ["", f"# {job.spec.describe_shape(job.shape)}", "[[sweep]]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in (*keys.items(), ("frozen", job.frozen)) if value]
        lines += [f"options.{name} = {json.dumps(value)}" for name, value in job.options]
    return "".join(f"{line}\n" for line in lines)


def default_jobs(names: Sequence[str]) -> list[Job]:
    ops = [OPS[_choice("op", name, OPS)] for name in names or OPS]
    workloads = [(op.name, w, w.shape(size)) for size in DEFAULT_SIZES for op in ops for w in op.workloads]
    return [Job(name, w.case, w.dtype, shape, w.options, w.frozen) for name, w, shape in workloads]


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
    if (version := top.pop("version", 1)) not in VERSIONS:
        raise ValueError(f"'version' is {version!r}, and this release reads 1 and {VERSIONS[-1]}")
    sweeps = _many("sweep", top.pop("sweep", {}))
    for number, sweep in enumerate(sweeps, start=1):
        try:
            # What stands at the top of the file is a default for every sweep.
            yield from (job._replace(turn=number - 1) for job in _sweep_jobs(top | _table(sweep, _KEYS)))
        except ValueError as error:
            raise ValueError(f"sweep {number}: {error}" if len(sweeps) > 1 else str(error)) from None


def _sweep_jobs(sweep: Mapping[str, Any]) -> Iterator[Job]:
    if "ops" not in sweep:
        raise ValueError(f"'ops' is missing; it lists some of {', '.join(map(repr, OPS))}")
    for op in (OPS[name] for name in _choices("ops", sweep["ops"], OPS)):
        names = [dtype_name(name) for name in _many("dtypes", sweep.get("dtypes", "float32"))]
        dtypes = [DTYPES[name] for name in _choices("dtypes", names, DTYPES)]
        options = _options(sweep.get("options", {}))
        frozen = tuple(_choices("frozen", sweep["frozen"], op.differentiable)) if "frozen" in sweep else ()
        if tensors := [name for name, _ in options if name in op.differentiable]:
            raise ValueError(f"'options' cannot replace the tensor {tensors[0]}; 'frozen' takes its gradient away")
        if frozen and set(frozen) == set(op.differentiable):
            raise ValueError(f"'frozen' must leave one of {', '.join(op.differentiable)} to be trained")
        for case in _choices("cases", sweep.get("cases", next(iter(op.cases))), op.cases):
            shapes = _shapes(op, _many("shapes", sweep.get("shapes", _default_shapes(op, case))))
            yield from (
                tried(Job(op.name, case, dtype, shape, options, frozen)) for shape in shapes for dtype in dtypes
            )


def _default_shapes(op: Op, case: str) -> list[list[int]]:
    for workload in op.workloads:
        if workload.case == case and workload.shape(DEFAULT_SIZES[0]) != workload.shape(DEFAULT_SIZES[1]):
            return [list(workload.shape(size)) for size in DEFAULT_SIZES]
    inner = op.cases[case].shape[1:]
    return [[size // math.prod(inner), *inner] for size in DEFAULT_SIZES]


def _options(given: Any) -> Options:
    if not isinstance(given, dict) or not all(map(is_option, given.values())):
        raise ValueError(
            f"'options' holds numbers, words and lists of them, as in options.softcap = 30.0; got {given!r}"
        )
    return tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in given.items())


def tried(job: Job) -> Job:
    """A case may need more of a shape than its op does, such as an axis to average over."""
    try:
        with configure(backend="triton", check=False):
            OPS[job.op].function(**job.arguments("meta"))
    except (ValueError, IndexError, TypeError) as error:
        given = f"{list(job.shape)} in 'shapes'"
        if job.options:
            given += f" with {dict(job.options)} in 'options'"
        raise ValueError(f"{given} does not suit the case {job.case!r}: {error}") from None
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
    return choose(what, given, {name: name for name in allowed})
