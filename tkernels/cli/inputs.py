"""What the user typed, or a message that says what is wrong with it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import typer

from tkernels._settings import HAS_TRITON

T = TypeVar("T")


def refuse(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"tkernels: {message}", err=True)
    raise typer.Exit(status)


@contextmanager
def refusing() -> Iterator[None]:
    """The library reports bad input as ValueError, or as IndexError for an axis."""
    try:
        yield
    except (ValueError, IndexError) as error:
        refuse(str(error))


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
