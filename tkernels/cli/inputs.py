"""What the commands share: what the user typed, or a message that says what is wrong with it, and a progress bar."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import Progress

from tkernels import _settings
from tkernels._triton import HAS_TRITON
from tkernels.catalog import OPS

_AXES = "; ".join(f"{op.name}: {op.axes}" for op in OPS.values() if op.shape_of)
SHAPE_HELP = f"Sizes, such as 4096,1000. Their axes, unless they are simply the input's, are these. {_AXES}."
Ops = Annotated[list[str] | None, typer.Argument(metavar="OP", help="Default: all of them.")]
Recipe = Annotated[Path | None, typer.Option(metavar="FILE", help="Ops, shapes, types and options, in TOML.")]
Shapes = Annotated[list[str] | None, typer.Option(metavar="SIZES", help=f"{SHAPE_HELP} It may be repeated.")]
Dtypes = Annotated[list[str] | None, typer.Option(metavar="TYPE", help="Such as bf16 or float32. It may be repeated.")]
Cases = Annotated[list[str] | None, typer.Option(metavar="NAME", help="One of the op's cases. It may be repeated.")]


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
        refuse("this command needs Triton, which is not installed; it is for Linux, and triton-windows for Windows")


choose = refusing()(_settings.choose)


def parse_shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.lower().strip("()[], "))
    # A leading zero is a thousands group, as in 1,000,000, which would otherwise be an empty tensor.
    if not all(re.fullmatch(r"0|[1-9]\d{0,17}", size.replace("_", "")) for size in sizes):
        refuse(f"--shape takes sizes without thousands separators, such as 1000000 or 4096,1000; got {text!r}")
    return tuple(int(size.replace("_", "")) for size in sizes)


def parse_shapes(texts: Sequence[str] | None, ops: Sequence[str] | None) -> list[tuple[int, ...]]:
    """It also says what their axes are taken for."""
    shapes = [parse_shape(text) for text in texts or ()]
    for op in (choose("op", name, OPS) for name in ops or ()):
        for shape in shapes:
            with refusing():
                op.require_shape("--shape", shape)
            typer.echo(f"{op.name}: {op.describe_shape(shape)}")
    return shapes


def parse_bytes(option: str, text: str) -> int:
    found = re.fullmatch(
        r"(\d{1,18}(?:\.\d+)?(?:e\d{1,2})?) *(?:([kmgt])(i?))?b?", text.strip().lower().replace("_", "")
    )
    if found is None:
        refuse(f"{option} takes bytes, such as 1000000, 1GB or 512MiB; got {text!r}")
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on standard error, and a function that sets its stage, the steps done and the steps in all."""
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("Starting", total=None)
        yield lambda stage, done, total: progress.update(bar, description=stage, completed=done, total=total)
