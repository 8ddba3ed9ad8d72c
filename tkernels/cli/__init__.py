"""The `tkernels` command."""

from typing import Annotated

import typer

from tkernels._version import __version__
from tkernels.cli.bench import bench, plot
from tkernels.cli.doctor import doctor
from tkernels.cli.explain import explain
from tkernels.cli.tune import tune

app = typer.Typer(
    help="Fused Triton kernels for PyTorch training losses.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # The boxed help gives each flag a type, as if it took a value.
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tkernels {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


for command in (bench, plot, tune, explain, doctor):
    app.command(short_help=command.__doc__)(command)
