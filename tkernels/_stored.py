"""Versioned JSON files, written whole or not at all, and read back into dataclasses."""

import dataclasses
import json
import os
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


def write(path: Path, version: int, content: Any) -> None:
    """`content` is a dataclass or a dict. A reader sees the old file or the new one, never a part."""
    fields = content if isinstance(content, dict) else dataclasses.asdict(content)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"version": version, **fields}, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, version: int, upgrades: Sequence[Upgrade] = ()) -> dict[str, Any]:
    """`upgrades` lead from each earlier version to the next."""
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no format version")
    stored = document["version"]
    if type(stored) is not int or not 1 <= stored <= version:
        raise ValueError(f"its format version is {stored!r}, and this release reads {version}")
    try:
        for upgrade in upgrades[stored - 1 :]:
            document = upgrade(document)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is not laid out as version {stored} is: {error!r}") from None
    return dict(document)


def load(path: Path, version: int, kind: type[T], upgrades: Sequence[Upgrade] = ()) -> T:
    """Raises ValueError, naming the file and the cause, if the file cannot be read as a `kind`."""
    try:
        loaded: T = _build(kind, read(path, version, upgrades), "it")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a {kind.__name__.lower()}: {error}") from None
    return loaded


def _build(kind: Any, value: Any, where: str) -> Any:
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if value is None else _build(parts[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _build(hint, value.get(name), repr(name)) for name, hint in hints.items()})
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_build(parts[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(parts[1], item, where) for key, item in value.items()}
    if type(value) is kind or (kind, type(value)) == (float, int) or (origin is typing.Literal and value in parts):
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {value!r:.60}")
