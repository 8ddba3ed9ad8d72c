import contextlib
import signal
import typing
from pathlib import Path
from typing import Annotated

import typer

from scripts.gpu_visit import filing, stages
from scripts.gpu_visit.archive import Archive, StageName
from scripts.gpu_visit.fake_timer import FakeGpuTimer
from scripts.gpu_visit.wheels import WHEELS, importing_from
from tkernels.catalog import OPS
from tkernels.cli.inputs import choose, refuse, refusing
from tkernels.perf.provenance import CHECKOUT
from tkernels.perf.timer import local_timer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def run(
    stage: Annotated[str, typer.Argument(help=", ".join(stages.STAGES))],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the stage's archive goes.")],
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this op. May be repeated.")] = None,
    patience: Annotated[
        float, typer.Option(min=0.1, metavar="FACTOR", help="Stretch each deadline, for a machine with few cores.")
    ] = 1,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run on the CPU, with a stand-in clock.")] = False,
) -> None:
    """Run one stage. Its archive is brought up to date as it goes."""
    name = choose("stage", stage, {name: name for name in typing.get_args(StageName)})
    ops = [choose("op", each, OPS) for each in op or OPS]
    timer = FakeGpuTimer() if rehearse else local_timer()
    if timer is None:
        refuse("there is no GPU; --rehearse runs a stage without one")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(round(patience * stages.STAGES[name].alarm_seconds * (10 if rehearse else 1)))
    with contextlib.ExitStack() as stack:
        with refusing():
            stack.enter_context(importing_from(sorted(WHEELS.glob("*.whl"))))
            archive = stack.enter_context(Archive(name, timer, out))
        passed = stages.STAGES[name].run(timer, archive, ops, patience)
    typer.echo(f"Wrote {archive.path}")
    raise typer.Exit(0 if passed else 1)


@app.command()
def file(archives: list[Path]) -> None:
    """File the stages' archives into tkernels/, autotune/ and perf_reports/."""
    with refusing():
        for path in filing.file_all(archives, CHECKOUT):
            typer.echo(f"Filed {path}")


app(prog_name="python -m scripts.gpu_visit")
