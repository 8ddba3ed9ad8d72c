import signal
from pathlib import Path
from typing import Annotated

import typer

from gpu_visit import filing, stages
from gpu_visit.archive import Archive
from gpu_visit.stand_in import StandIn
from tkernels.cli.inputs import choose, refuse, refusing
from tkernels.perf.provenance import CHECKOUT
from tkernels.perf.rig import local_rig

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def run(
    stage: Annotated[str, typer.Argument(help=", ".join(stages.STAGES))],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the stage's archive goes.")],
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run on the CPU, with a stand-in clock.")] = False,
) -> None:
    """Run one stage. Its archive is brought up to date as it goes."""
    name = choose("stage", stage, {name: name for name in stages.STAGES})
    rig = StandIn() if rehearse else local_rig()
    if rig is None:
        refuse("there is no GPU; --rehearse runs a stage without one")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(stages.ALARM_SECONDS * (10 if rehearse else 1))
    with Archive(name, rig, out) as archive:
        passed = stages.STAGES[name](rig, archive)
    typer.echo(f"Wrote {archive.path}")
    raise typer.Exit(0 if passed else 1)


@app.command()
def file(archives: list[Path]) -> None:
    """File the stages' archives into tkernels/, autotune/ and perf_reports/."""
    with refusing():
        for path in filing.file_all(archives, CHECKOUT):
            typer.echo(f"Filed {path}")


app(prog_name="python -m gpu_visit")
