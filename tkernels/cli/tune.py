from pathlib import Path
from typing import Annotated

import typer

from tkernels._settings import cache_dir
from tkernels.cli.inputs import (
    Cases,
    Dtypes,
    Ops,
    Recipe,
    Shapes,
    parse_shapes,
    progress_bar,
    refuse,
    refusing,
    require_triton,
)


def tune(
    ops: Ops = None,
    recipe: Recipe = None,
    shape: Shapes = None,
    dtype: Dtypes = None,
    case: Cases = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Default: try every candidate.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the record goes.")] = Path("tkernels-tuning"),
    target: Annotated[str | None, typer.Option(metavar="ARCH", help="Only screen, for a GPU such as sm_90.")] = None,
) -> None:
    """Find each kernel's fastest configuration on this GPU, and store it in the cache folder."""
    require_triton()
    from tkernels import tuning
    from tkernels.tuning import summary

    shapes = parse_shapes(shape, ops)
    with refusing(), progress_bar() as progress:
        record = tuning.tune(
            ops or (),
            recipe=recipe,
            shapes=shapes,
            dtypes=dtype or (),
            cases=case or (),
            budget=budget,
            out=out,
            target=target,
            progress=progress,
        )
    typer.echo(f"{summary.for_console(record)}\n\nThe details and the heat maps are in {out / 'README.md'}.")
    if record.gpu is None:
        typer.echo("Nothing was timed, so no winner was stored.")
    elif record.table is None:
        refuse(f"no winner was stored in {cache_dir()}", status=1)
    else:
        typer.echo(f"The winners are stored in {cache_dir() / record.table}.")
