from pathlib import Path
from typing import Annotated

import typer

from tkernels.cli.inputs import refusing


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
