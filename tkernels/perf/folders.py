"""Check a report's folder before any work is done: it must be writable, and hold nothing that would be destroyed."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

PAGE = "README.md"
EARLIER = "earlier"
# Starts a line of each page, and is in the metadata of each picture.
SIGNATURE = "Written by tkernels"
PICTURE_METADATA = {"Software": SIGNATURE}


def claim(folder: Path, command: str, pictures: Iterable[str], data: Mapping[str, Callable[[Path], object]]) -> None:
    """Make `folder` ready for the page of `command`, its `pictures`, and the `data` files, each with its reader."""
    require_writable(folder)

    def holds(name: str, text: str) -> bool:
        return (folder / name).is_file() and text.encode() in (folder / name).read_bytes()

    def is_ours(name: str) -> bool:
        if name in data:
            return _opens(folder / name, data[name])
        return holds(name, f"{SIGNATURE} {command}" if name == PAGE else SIGNATURE)

    for name in (PAGE, *data, *pictures):
        path = folder / name
        if not os.path.lexists(path):
            continue
        if not os.access(path, os.R_OK | os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            raise ValueError(f"cannot write to {path}: Permission denied")
        if not is_ours(name):
            raise ValueError(f"this would overwrite {path}, which {command} did not write; choose another folder")


def set_aside(path: Path) -> Path:
    """Move figures that a new run cannot add to into a numbered folder of their own, and give their new path."""
    numbered = (path.parent / EARLIER / str(number) for number in itertools.count(1))
    folder = next(folder for folder in numbered if not os.path.lexists(folder))
    require_writable(folder)
    return path.rename(folder / path.name)


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None


def _opens(path: Path, read: Callable[[Path], object]) -> bool:
    try:
        read(path)
    except ValueError:
        return False
    return True
