"""Tables of tuned configurations: one JSON file per GPU model. docs/tuning.md gives the format.

A table only buys speed. So one that cannot be read or written costs a single warning, and nothing more.
"""

import functools
import operator
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from tkernels import _stored
from tkernels._settings import cache_dir
from tkernels.launcher.plan import Gpu, Source

VERSION = 1
SHIPPED = Path(__file__).parents[1] / "tuning" / "tables"
LOCK_SECONDS = 30


class Key(NamedTuple):
    kernel: str
    fingerprint: str
    triton: str
    dtype: str
    variant: str
    bucket: tuple[int, ...]

    def difference_from(self, other: "Key") -> str:
        differs = {
            f"Triton {self.triton}": self.triton != other.triton,
            f"bucket {list(self.bucket)}": self.bucket != other.bucket,
        }
        return ", ".join(filter(differs.get, differs))


# The fields of a Key, "config", and whatever else the writer knew.
Entry = Mapping[str, Any]

_UNUSABLE = (OSError, ValueError, TypeError, KeyError)
_warned: set[Path] = set()


def user_table(gpu: Gpu) -> Path:
    return cache_dir() / f"{gpu.slug}.json"


def search_path(gpu: Gpu) -> list[tuple[Source, Path]]:
    return [("user cache", user_table(gpu)), ("shipped table", SHIPPED / f"{gpu.slug}.json")]


def nearest_first(key: Key, gpu: Gpu, other_rows: bool) -> list[tuple[Source, Key, Entry]]:
    """The entries that can serve `key`: its own, then another Triton's, then those for `other_rows`, near to far."""

    def kin(other: Key) -> Key:
        return other._replace(triton="", bucket=other.bucket[1:] if other_rows else other.bucket)

    def distance(other: Key) -> tuple[int, bool, int]:
        doublings = other.bucket[0].bit_length() - key.bucket[0].bit_length()
        return abs(doublings), other.triton != key.triton, -doublings

    wanted = kin(key)
    found = [
        (source, other, entry)
        for source, path in search_path(gpu)
        for other, entry in read(path).items()
        if other.bucket and kin(other) == wanted
    ]
    # The sort is stable, so the user's cache wins a tie.
    return sorted(found, key=lambda item: distance(item[1]))


@functools.cache
def read(path: Path) -> dict[Key, Entry]:
    """The file as this process last saw it, with all that this process has stored."""
    return _read_or_warn(path)


def refresh(path: Path) -> dict[Key, Entry]:
    """Take in what other processes have stored since."""
    read(path).update(_read_or_warn(path))
    return read(path)


def store(path: Path, entries: Iterable[Entry]) -> bool:
    """Merge `entries` into the file, and say whether that worked. This process has them either way."""
    new = {_key(entry): entry for entry in entries}
    read(path).update(new)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            _stored.write(path, VERSION, {"entries": list((_parse(path) | new).values())})
    except _UNUSABLE as error:
        _warn_once(path, "write", error)
        return False
    return True


def _read_or_warn(path: Path) -> dict[Key, Entry]:
    try:
        return _parse(path)
    except _UNUSABLE as error:
        _warn_once(path, "read", error)
        return {}


def _parse(path: Path) -> dict[Key, Entry]:
    try:
        entries = _stored.read(path, VERSION)["entries"]
    except FileNotFoundError:
        return {}
    return {_key(entry): entry for entry in entries}


def _key(entry: Entry) -> Key:
    key = Key._make(entry[field] for field in Key._fields)
    return key._replace(bucket=tuple(map(operator.index, key.bucket)))


def _warn_once(path: Path, action: str, error: Exception) -> None:
    if path not in _warned:
        _warned.add(path)
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        warnings.warn(f"tkernels cannot {action} the tuning table {path}, and leaves it alone: {cause}", stacklevel=1)
