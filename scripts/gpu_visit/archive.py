"""The one file that a stage leaves."""

import os
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tkernels import _stored
from tkernels.perf import folders, provenance
from tkernels.perf.timer import GpuTimer

VERSION = 1
MANIFEST = "manifest.json"

StageName = Literal["headline", "tests", "sweep", "bench"]


@dataclass(frozen=True)
class Manifest:
    """`source` identifies the code even where the checkout came without its history."""

    stage: StageName
    gpu: str
    rehearsal: bool
    source: str
    versions: dict[str, str]


def unpack(path: Path, folder: Path) -> Manifest:
    try:
        with zipfile.ZipFile(path) as packed:
            packed.extractall(folder)
        return _stored.load(folder / MANIFEST, VERSION, Manifest)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a stage's archive: {error}") from None


class Archive:
    """A folder to work in, which `save` packs. It is packed once more at the end, however the stage ends.

    A sweep or a benchmark starts with what the archive held before, and goes on from there.
    """

    def __init__(self, stage: StageName, timer: GpuTimer, out: Path) -> None:
        folders.require_writable(out)
        self.path = out / f"{stage}.zip"
        self._scratch = Path(tempfile.mkdtemp())
        self.folder = self._scratch / stage
        rehearsal = timer.device.type != "cuda"
        self.manifest = Manifest(stage, timer.gpu.name, rehearsal, provenance.source_digest(), provenance.versions())
        before = unpack(self.path, self.folder) if self.path.exists() else self.manifest
        if before.gpu != self.manifest.gpu:
            raise ValueError(f"{self.path} holds the results of {before.gpu}; choose another --out")
        self.folder.mkdir(exist_ok=True)
        if stage != "sweep" and self.path.exists():
            # Only a sweep keeps all that it found before.
            folders.set_aside(self.path)
        if stage in ("headline", "tests"):
            # These run whole each time, and a page that stayed would pass for the new one.
            for page in self.folder.iterdir():
                page.unlink()
        _stored.write(self.folder / MANIFEST, VERSION, self.manifest)

    def __enter__(self) -> Self:
        self.save()
        return self

    def __exit__(self, *exception: object) -> None:
        self.save()
        shutil.rmtree(self._scratch)

    def save(self) -> None:
        packed = shutil.make_archive(str(self.path.with_name(f".{self.path.stem}-{os.getpid()}")), "zip", self.folder)
        Path(packed).replace(self.path)
