"""What a stored figure was measured with."""

import shutil
import subprocess
from pathlib import Path

import torch
import triton

import tkernels

CHECKOUT = Path(tkernels.__file__).parents[1]


def versions() -> dict[str, str]:
    return {"tkernels": tkernels.__version__, "torch": str(torch.__version__), "triton": triton.__version__}


def commit() -> str | None:
    """None for an installed package, whose surroundings may be someone else's repository."""
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        return None
    head, changes = _git("rev-parse", "--verify", "--quiet", "HEAD"), _git("status", "--porcelain", "tkernels")
    return f"{head}-dirty" if head and changes else head or None


def _git(*words: str) -> str:
    return subprocess.run(["git", "-C", CHECKOUT, *words], capture_output=True, text=True).stdout.strip()
