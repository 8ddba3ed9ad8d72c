"""Text for reports. Names and messages come from files and from other programs, and must stay plain text."""

import re
from collections.abc import Sequence

from tabulate import tabulate

Table = tuple[Sequence[str], Sequence[Sequence[str]]]


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"[:200]


def escaped(text: str) -> str:
    """Inert in Markdown. An underscore inside a word already is."""
    return re.sub(r"([\\`*\[\]<>|~&$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def for_terminal(table: Table) -> str:
    headers, rows = table
    return tabulate(rows, headers, disable_numparse=True)


def for_markdown(table: Table) -> str:
    headers, rows = table
    return tabulate([[escaped(cell) for cell in row] for row in rows], headers, "github", disable_numparse=True)


def size(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
