"""The one file that a stage leaves."""

import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tkernels import _stored
from tkernels.perf import provenance
from tkernels.perf.rig import Rig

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

    `earlier` is a folder with what the archive held before, if anything.
    """

    def __init__(self, stage: StageName, rig: Rig, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.path = out / f"{stage}.zip"
        self._scratch = Path(tempfile.mkdtemp())
        self.folder, self.earlier = self._scratch / stage, self._scratch / "earlier"
        self.folder.mkdir()
        if self.path.exists():
            unpack(self.path, self.earlier)
        rehearsal = rig.device.type != "cuda"
        self.manifest = Manifest(stage, rig.gpu.name, rehearsal, provenance.source_digest(), provenance.versions())
        _stored.write(self.folder / MANIFEST, VERSION, self.manifest)

    def __enter__(self) -> Self:
        self.save()
        return self

    def __exit__(self, *exception: object) -> None:
        self.save()
        shutil.rmtree(self._scratch)

    def save(self) -> None:
        packed = shutil.make_archive(str(self.path.with_name(f"{self.path.stem}-draft")), "zip", self.folder)
        Path(packed).replace(self.path)
