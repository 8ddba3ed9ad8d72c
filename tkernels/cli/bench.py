from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from tkernels.cli.inputs import choose, refuse, require_triton
from tkernels.ops.catalog import OPS


def bench(
    ops: Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="Default: all of them.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Two sizes only.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")] = Path("tkernels-report"),
) -> None:
    """Check each op against its reference, and measure it: timed on a GPU, counted without one."""
    chosen = {op.name: op for op in (choose("op", name, OPS) for name in ops or OPS)}
    require_triton()
    from tkernels.perf import benchmark, summary

    page = out / "README.md"
    if page.exists() and not (out / "results.json").exists():
        refuse(f"the report would overwrite {page}, which is not part of one; choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        refuse(f"cannot write the report to {out}: {error.strerror}")

    kind: benchmark.Kind = "timed" if torch.cuda.is_available() else "counted"
    device = torch.device("cuda" if kind == "timed" else "cpu")
    sizes = (benchmark.QUICK_SIZES if quick else benchmark.FULL_SIZES)[kind]
    progress = Console(stderr=True)
    try:
        report = benchmark.run(
            list(chosen.values()),
            kind,
            device,
            sizes,
            lambda jobs: track(jobs, "Measuring", console=progress, transient=True),
        )
    except benchmark.WrongResultError as error:
        refuse(str(error), status=1)
    typer.echo(f"{report.title}\n\n{summary.table(report, 'simple')}\n")
    Console(highlight=False, markup=False).print(summary.method(report))
    typer.echo("\nWrote " + ", ".join(map(str, summary.write(report, out))))
