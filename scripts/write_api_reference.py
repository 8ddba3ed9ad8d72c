"""Write docs/api.md from the public signatures and docstrings."""

import inspect
from pathlib import Path
from typing import Any

import tkernels as tk
from tkernels import tuning
from tkernels.integrations import torchvision, transformers, trl

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = (tk, tk.fused, tk.nn, tk.distributed, tk.custom, transformers, trl, torchvision, tuning)
INTRODUCTION = """\
# API reference

Written by `scripts/write_api_reference.py` from the docstrings. `tk` is `tkernels`. [Using the ops](usage.md) says
what all of them promise."""


def signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(plain))


def entry(name: str, member: Any) -> str:
    lines = [f"{name}{signature(member)}"]
    if hasattr(member, "forward"):
        lines.append(f"    .forward{signature(member.forward)}")
    text = "\n".join([*lines, "", inspect.getdoc(member) or ""])
    entries = [f"### `{name}`\n\n```text\n{text}\n```"]
    if inspect.isclass(member):
        builders = [key for key, value in vars(member).items() if isinstance(value, classmethod) and key[0] != "_"]
        entries += [entry(f"{name}.{key}", getattr(member, key)) for key in builders]
    return "\n\n".join(entries)


def page() -> str:
    parts = [INTRODUCTION]
    for module in MODULES:
        imported_with_tk = module in (tk, tk.fused, tk.nn, tk.distributed, tk.custom)
        prefix = module.__name__.replace("tkernels", "tk") if imported_with_tk else module.__name__
        members = {name: getattr(module, name) for name in sorted(module.__all__)}
        parts.append(f"## `{prefix}`")
        parts += [entry(f"{prefix}.{name}", member) for name, member in members.items() if callable(member)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
