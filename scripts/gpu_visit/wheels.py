"""Use a baseline on a machine that has no network, and where nothing is installed."""

import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tkernels.perf.provenance import CHECKOUT

# `make wheels` fills it.
WHEELS = CHECKOUT / "wheels"


@contextmanager
def importing_from(wheels: Sequence[Path]) -> Iterator[None]:
    """They are unpacked, because Triton reads a kernel's source from its file."""
    with tempfile.TemporaryDirectory() as folder:
        for wheel in wheels:
            if not zipfile.is_zipfile(wheel):
                raise ValueError(f"{wheel} is not a wheel; delete it, and run `make wheels`")
            with zipfile.ZipFile(wheel) as packed:
                packed.extractall(folder)
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
