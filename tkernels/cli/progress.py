from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on standard error, and a function that sets its stage, the steps done and the steps in all."""
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("Starting", total=None)
        yield lambda stage, done, total: progress.update(bar, description=stage, completed=done, total=total)
