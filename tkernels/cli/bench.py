"""The commands that write a benchmark's report."""

from pathlib import Path
from typing import Annotated

import typer

from tkernels.catalog import OPS
from tkernels.cli.inputs import (
    Cases,
    Dtypes,
    Ops,
    Recipe,
    Shapes,
    choose,
    parse_shapes,
    progress_bar,
    refuse,
    refusing,
    require_triton,
)


def bench(
    ops: Ops = None,
    recipe: Recipe = None,
    shape: Shapes = None,
    dtype: Dtypes = None,
    case: Cases = None,
    quick: Annotated[bool, typer.Option("--quick", help="Two small sizes, and few real shapes.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("tkernels-report"),
    compare: Annotated[
        Path | None, typer.Option(metavar="OLD.json", help="Exit with 1 on a regression from it.")
    ] = None,
) -> None:
    """Check each op against its reference, and measure it beside its baselines: timed on a GPU, counted without one."""
    chosen = {op.name: op for op in (choose("op", name, OPS) for name in ops or OPS)}
    require_triton()
    from tkernels.perf import benchmark, folders, summary
    from tkernels.perf.compare import regressions, require_comparable
    from tkernels.perf.results import Report
    from tkernels.perf.timer import local_timer
    from tkernels.tuning import recipes

    timer = local_timer()
    with refusing():
        if recipe or shape or dtype or case:
            own = recipes.choose_jobs(ops or (), recipe, parse_shapes(shape, ops), dtype or (), case or ())
            jobs = [benchmark.Job(job.spec, job.workload, job.shape) for job in recipes.distinct(own)]
        else:
            jobs = benchmark.plan_jobs(list(chosen.values()), timer, quick)
        old = Report.load(compare) if compare else None
        if old and compare:
            require_comparable(old, *benchmark.identity(timer))
            if not {(r.op, r.case, r.shape) for r in old.results} & {
                (j.op.name, j.workload.name, j.shape) for j in jobs
            }:
                refuse(f"{compare} shares no workload and size with this run")
        summary.claim(out, with_results=True)
        if (out / "results.json").exists():
            typer.echo(f"The earlier results are now in {folders.set_aside(out / 'results.json')}.")

    with progress_bar() as progress:
        for report in benchmark.run(jobs, timer):
            report.save(out / "results.json")
            progress("Measuring", len(report.results), len(jobs))
    typer.echo(summary.for_console(report))
    page, *pictures = summary.write_page(report, out)
    typer.echo(f"\nWrote {page}, and beside it {', '.join(['results.json', *(x.name for x in pictures)])}.")

    problems = report.faults
    if old:
        shared, worse = regressions(old, report)
        typer.echo(f"Compared {shared} runs with {compare}: {len(worse)} regressions.")
        problems += worse
    if problems:
        refuse("\n  ".join(["these need attention:", *problems]), status=1)


def plot(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="A benchmark's results.json, or its folder.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: beside the results.")] = None,
) -> None:
    """Draw a benchmark's plots and summary again from its JSON. This needs neither a GPU nor Triton."""
    from tkernels.perf import summary
    from tkernels.perf.results import Report

    with refusing():
        report = Report.load(results)
        folder = out or (results if results.is_dir() else results.parent)
        summary.claim(folder, with_results=False)
    typer.echo("Wrote " + ", ".join(map(str, summary.write_page(report, folder))))
