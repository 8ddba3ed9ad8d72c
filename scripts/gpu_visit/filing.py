"""Move what a real GPU measured into the repository."""

import dataclasses
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from scripts.gpu_visit import archive
from scripts.gpu_visit.archive import Manifest
from scripts.gpu_visit.fake_timer import FAKE_GPU
from tkernels.launcher import tables
from tkernels.launcher.plan import Gpu
from tkernels.perf import provenance, summary
from tkernels.perf.results import Report
from tkernels.tuning import summary as sweep_summary
from tkernels.tuning.record import Record
from tkernels.tuning.sweep import RECORD

Content = Report | Record | Path


def file_all(paths: Sequence[Path], root: Path) -> list[Path]:
    """Every archive is read and vetted before any is filed. Pages and plots are drawn afresh from the JSON."""
    with tempfile.TemporaryDirectory() as scratch:
        unpacked = [_unpack(path, Path(scratch, str(index))) for index, path in enumerate(paths)]
        return [filed for manifest, contents in unpacked for each in contents for filed in _file(manifest, each, root)]


def _unpack(path: Path, folder: Path) -> tuple[Manifest, list[Content]]:
    manifest = archive.unpack(path, folder)
    readers: dict[Path, Callable[[Path], Content]] = {
        folder / "tests.md": Path,
        folder / "results.json": Report.load,
        folder / "record" / RECORD: Record.load,
    }
    contents = [read(file) for file, read in readers.items() if file.exists()]
    if not contents:
        raise ValueError(f"{path} is not a stage's archive with results: no step of it finished")
    if manifest.rehearsal or FAKE_GPU.name in (manifest.gpu, *(getattr(each, "gpu", None) for each in contents)):
        raise ValueError(f"{path} is from a rehearsal. Its figures come from no GPU, and cannot be filed")
    if manifest.source != provenance.source_digest():
        warnings.warn(
            f"{path} is from other source than this checkout's; a changed kernel's entries will miss", stacklevel=1
        )
        return manifest, contents
    return manifest, [
        each if isinstance(each, Path) or each.commit else dataclasses.replace(each, commit=provenance.commit())
        for each in contents
    ]


def _file(manifest: Manifest, content: Content, root: Path) -> list[Path]:
    slug = Gpu(manifest.gpu, 0).slug
    folder = root / ("autotune" if isinstance(content, Record) else "perf_reports") / slug
    # A short run must not take the place of a whole one.
    folder /= "headline" if manifest.stage == "headline" else ""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        return [Path(shutil.copy(content, folder))]
    if isinstance(content, Report):
        content.save(folder / "results.json")
        summary.write_page(content, folder)
        return [folder]
    whole = content.after(Record.load(folder / RECORD) if (folder / RECORD).exists() else None)
    whole.save(folder / RECORD)
    sweep_summary.write_page(whole, folder)
    table = root / "tkernels" / "tuning" / "tables" / f"{slug}.json"
    if not tables.store(table, [outcome.table_entry() for outcome in whole.outcomes if outcome.winner is not None]):
        raise ValueError(f"cannot write {table}")
    table.with_suffix(".lock").unlink(missing_ok=True)
    return [folder, table]
