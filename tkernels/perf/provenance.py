"""What a stored figure was measured with."""

import hashlib
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import torch
import triton

from tkernels._version import __version__

CHECKOUT = Path(__file__).parents[2]
BASELINE_PACKAGES = ("liger-kernel", "torchvision", "trl")


def versions() -> dict[str, str]:
    return {"tkernels": __version__, "torch": str(torch.__version__), "triton": triton.__version__}


def benchmark_versions() -> dict[str, str]:
    """With the baselines' packages that are installed, and the code itself, which may have changed since a commit."""
    baselines = {
        name: found.version for name in BASELINE_PACKAGES for found in [*metadata.distributions(name=name)][:1]
    }
    return {**versions(), **baselines, "source": source_digest()}


def source_digest() -> str:
    files = sorted((CHECKOUT / "tkernels").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def commit() -> str | None:
    """None for an installed package, whose surroundings may be someone else's repository."""
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        return None
    head, changes = _git("rev-parse", "--verify", "--quiet", "HEAD"), _git("status", "--porcelain", "tkernels")
    return f"{head}-dirty" if head and changes else head or None


def _git(*words: str) -> str:
    return subprocess.run(["git", "-C", CHECKOUT, *words], capture_output=True, text=True).stdout.strip()
