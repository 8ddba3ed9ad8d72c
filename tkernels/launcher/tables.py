"""Tables of tuned configurations: one JSON file per GPU model. docs/configurations.md gives the format."""

import functools
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tkernels._settings import cache_dir
from tkernels.launcher.plan import Gpu, Source

VERSION = 1
SHIPPED = Path(__file__).parents[1] / "tuning" / "tables"


class Key(NamedTuple):
    kernel: str
    fingerprint: str
    triton: str
    dtype: str
    variant: str
    bucket: tuple[int, ...]


Table = Mapping[Key, Mapping[str, int]]


def search_path(gpu: Gpu) -> list[tuple[Source, Path]]:
    name = re.sub(r"[^a-z0-9]+", "-", gpu.name.lower()).strip("-") + ".json"
    return [("user cache", cache_dir() / name), ("shipped table", SHIPPED / name)]


@functools.cache
def read(path: Path) -> Table:
    """A table only buys speed, so one that cannot be used costs a single warning and counts as empty."""
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
        warnings.warn(f"tkernels ignores the tuning table {path}: {cause}", stacklevel=1)
        return {}


def _parse(content: bytes) -> Table:
    document = json.loads(content)
    if document["version"] != VERSION:
        raise ValueError(f"its format version is {document['version']!r}, and this release reads {VERSION}")
    return {_key(entry): entry["config"] for entry in document["entries"]}


def _key(entry: Mapping[str, Any]) -> Key:
    key = Key._make(entry[field] for field in Key._fields)
    return key._replace(bucket=tuple(key.bucket))
