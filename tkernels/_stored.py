"""Versioned JSON files, written whole or not at all, and read back into dataclasses."""

import dataclasses
import json
import os
import typing
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")


def write(path: Path, version: int, content: Any) -> None:
    """`content` is a dataclass or a dict. A reader sees the old file or the new one, never a part."""
    fields = content if isinstance(content, dict) else dataclasses.asdict(content)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"version": version, **fields}, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, version: int) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError("it has no format version")
    if document["version"] != version:
        raise ValueError(f"its format version is {document['version']!r}, and this release reads {version}")
    return document


def load(path: Path, version: int, kind: type[T]) -> T:
    """Raises ValueError, naming the file and the cause, if the file cannot be read as a `kind`."""
    try:
        loaded: T = _build(kind, read(path, version), "it")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path} as a {kind.__name__.lower()}: {error}") from None
    return loaded


def _build(kind: Any, value: Any, where: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if value is None else _build(parts[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        # A field with a default came after the first files were written, so a file may lack it.
        optional = {field.name for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING}
        names = [name for name in hints if name in value or name not in optional]
        return kind(**{name: _build(hints[name], value.get(name), repr(name)) for name in names})
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_build(parts[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(parts[1], item, where) for key, item in value.items()}
    if type(value) is kind or (kind, type(value)) == (float, int) or (origin is typing.Literal and value in parts):
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {value!r:.60}")
