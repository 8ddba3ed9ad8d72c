from pathlib import Path
from typing import Annotated

import typer

from tkernels._settings import cache_dir
from tkernels.cli.inputs import refuse, refusing, require_triton
from tkernels.cli.progress import progress_bar


def tune(
    ops: Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="Default: all of them.")] = None,
    recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Ops, shapes and types, in TOML.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Default: try every candidate.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the record goes.")] = Path("tkernels-tuning"),
    target: Annotated[str | None, typer.Option(metavar="ARCH", help="Only screen, for a GPU such as sm_90.")] = None,
) -> None:
    """Find each kernel's fastest configuration on this GPU, and store it in the cache folder."""
    require_triton()
    from tkernels import tuning
    from tkernels.tuning import summary

    with refusing(), progress_bar() as progress:
        record = tuning.tune(ops or (), recipe=recipe, budget=budget, out=out, target=target, progress=progress)
    typer.echo(f"{summary.for_console(record)}\n\nThe details and the heat maps are in {out / 'README.md'}.")
    if record.gpu is None:
        typer.echo("Nothing was timed, so no winner was stored.")
    elif record.table is None:
        refuse(f"no winner was stored in {cache_dir()}", status=1)
    else:
        typer.echo(f"The winners are stored in {cache_dir() / record.table}.")
