"""The one file that a stage leaves."""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tkernels import _stored
from tkernels.perf import provenance
from tkernels.perf.rig import Rig

VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """`source` identifies the code even where the checkout came without its history."""

    stage: Literal["tests", "sweep", "bench"]
    gpu: str
    rehearsal: bool
    source: str
    versions: dict[str, str]


def source_digest() -> str:
    files = sorted((provenance.CHECKOUT / "tkernels").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class Archive:
    """A folder to work in, which `save` packs. It is packed once more at the end, however the stage ends."""

    def __init__(self, stage: str, rig: Rig, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.path = out / f"{stage}.zip"
        self._scratch = Path(tempfile.mkdtemp())
        self.folder = self._scratch / stage
        self.folder.mkdir()
        manifest = Manifest(stage, rig.gpu.name, rig.device.type != "cuda", source_digest(), provenance.versions())  # type: ignore[arg-type]
        _stored.write(self.folder / MANIFEST, VERSION, manifest)

    def __enter__(self) -> Self:
        self.save()
        return self

    def __exit__(self, *exception: object) -> None:
        self.save()
        shutil.rmtree(self._scratch)

    def save(self) -> None:
        packed = shutil.make_archive(str(self.path.with_name(f"{self.path.stem}-draft")), "zip", self.folder)
        Path(packed).replace(self.path)
