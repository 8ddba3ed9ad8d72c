"""What the user typed, or a message that says what is wrong with it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import typer

from tkernels._settings import HAS_TRITON

T = TypeVar("T")


def refuse(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"tkernels: {message}", err=True)
    raise typer.Exit(status)


@contextmanager
def refusing() -> Iterator[None]:
    """The library reports bad input as ValueError, or as IndexError for an axis. A bad folder is input too."""
    try:
        yield
    except (ValueError, IndexError) as error:
        refuse(str(error))
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        refuse(f"cannot write to {error.filename}: {error.strerror}")


def spare_readme(folder: Path, command: str) -> None:
    """Refuse a folder whose README.md that command did not write."""
    page = folder / "README.md"
    if page.is_file() and f"Written by tkernels {command}".encode() not in page.read_bytes():
        refuse(f"the report would overwrite {page}, which is not an earlier one; choose another --out")


def require_triton() -> None:
    if not HAS_TRITON:
        refuse("this command needs Triton, which is not installed; it exists for Linux only")


def choose(what: str, given: str, choices: Mapping[str, T]) -> T:
    key = given.strip().lower()
    if key not in choices:
        refuse(f"unknown {what} {given!r}; the known ones are {', '.join(map(repr, choices))}")
    return choices[key]


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("()[], "))
    # A leading zero is a thousands group, as in 1,000,000, which would otherwise be an empty tensor.
    if not all(re.fullmatch(r"0|[1-9]\d{0,17}", size.replace("_", "")) for size in sizes):
        refuse(f"--shape takes sizes without thousands separators, such as 1000000 or 4096,1000; got {text!r}")
    return tuple(int(size.replace("_", "")) for size in sizes)
