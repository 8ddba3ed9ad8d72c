"""Move what a real GPU measured into the repository."""

import dataclasses
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

from gpu_visit import archive
from gpu_visit.archive import Manifest
from gpu_visit.stand_in import STAND_IN
from tkernels import _stored
from tkernels.launcher import tables
from tkernels.launcher.plan import Gpu
from tkernels.perf import provenance, summary
from tkernels.perf.results import Report
from tkernels.tuning import summary as sweep_summary
from tkernels.tuning.record import Record
from tkernels.tuning.sweep import RECORD


def file_all(paths: Sequence[Path], root: Path) -> list[Path]:
    """Every archive is read and vetted before any is filed. Pages and plots are drawn afresh from the JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = [_unpack(path, Path(scratch, str(index))) for index, path in enumerate(paths)]
        return [filed for manifest, content in unpacked for filed in _file(manifest, content, root)]


def _unpack(path: Path, folder: Path) -> tuple[Manifest, Report | Record | Path]:
    try:
        with zipfile.ZipFile(path) as packed:
            packed.extractall(folder)
        manifest = _stored.load(folder / archive.MANIFEST, archive.VERSION, Manifest)
        content: Report | Record | Path = folder / "tests.md"
        if manifest.stage != "tests":
            content = Report.load(folder) if manifest.stage == "bench" else Record.load(folder / "record" / RECORD)
        elif not (folder / "tests.md").exists():
            raise ValueError("no step of it finished")
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a stage's archive with results: {error}") from None
    if manifest.rehearsal or STAND_IN.name in (manifest.gpu, getattr(content, "gpu", None)):
        raise ValueError(f"{path} is from a rehearsal. Its figures come from no GPU, and cannot be filed")
    if manifest.source != archive.source_digest():
        warnings.warn(
            f"{path} is from other source than this checkout's; a changed kernel's entries will miss", stacklevel=1
        )
    elif not isinstance(content, Path) and content.commit is None:
        content = dataclasses.replace(content, commit=provenance.commit())
    return manifest, content


def _file(manifest: Manifest, content: Report | Record | Path, root: Path) -> list[Path]:
    slug = Gpu(manifest.gpu, 0).slug
    folder = root / ("autotune" if isinstance(content, Record) else "perf_reports") / slug
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        return [Path(shutil.copy(content, folder))]
    if isinstance(content, Report):
        content.save(folder / "results.json")
        summary.write_page(content, folder)
        return [folder]
    content.save(folder / RECORD)
    sweep_summary.write_page(content, folder)
    table = root / "tkernels" / "tuning" / "tables" / f"{slug}.json"
    if not tables.store(table, [outcome.table_entry() for outcome in content.outcomes if outcome.winner is not None]):
        raise ValueError(f"cannot write {table}")
    table.with_suffix(".lock").unlink(missing_ok=True)
    return [folder, table]
