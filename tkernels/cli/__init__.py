"""The `tkernels` command."""

import typer

from tkernels.cli.bench import bench
from tkernels.cli.doctor import doctor
from tkernels.cli.explain import explain
from tkernels.cli.plot import plot
from tkernels.cli.tune import tune

app = typer.Typer(
    help="Fused Triton kernels for PyTorch training losses.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (bench, plot, tune, explain, doctor):
    app.command()(command)
