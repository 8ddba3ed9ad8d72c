"""Write docs/api.md from the public signatures and docstrings."""

import inspect
import re
import textwrap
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


def markdown(docstring: str) -> str:
    """A section's items become a list, and an example a block of code."""
    text, *sections = re.split(r"^(Args|Attributes|Returns|Raises|Example):\n", docstring, flags=re.MULTILINE)
    parts = [text.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif title == "Returns":
            parts.append(f"**Returns:** {body}")
        else:
            items = re.sub(r"^([\w, ]+):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
            parts.append(f"**{title}:**\n\n{items}")
    # Outside code, Markdown would take the stars of a product for emphasis.
    return re.sub(r"(?s)(```.*?```|`.*?`|\*\*\w+:\*\*)|\*", lambda found: found[1] or r"\*", "\n\n".join(parts))


def entry(name: str, member: Any) -> str:
    calls = [f"{name}{signature(member)}"]
    if hasattr(member, "forward"):
        calls.append(f"    .forward{signature(member.forward)}")
    call = "\n".join(textwrap.fill(line, 100, subsequent_indent=8 * " ") for line in calls)
    entries = [f"### `{name}`\n\n```text\n{call}\n```\n\n{markdown(inspect.getdoc(member) or '')}"]
    if inspect.isclass(member):
        builders = [key for key, value in vars(member).items() if isinstance(value, classmethod) and key[0] != "_"]
        entries += [entry(f"{name}.{key}", getattr(member, key)) for key in builders]
    return "\n\n".join(entries)


def page() -> str:
    contents, parts = [], []
    for module in MODULES:
        imported_with_tk = module is tk or module.__name__.removeprefix("tkernels.") in tk.__all__
        prefix = module.__name__.replace("tkernels", "tk") if imported_with_tk else module.__name__
        names = [name for name in sorted(module.__all__) if callable(getattr(module, name))]
        links = [f"[`{name}`](#{(prefix + name).replace('.', '').lower()})" for name in names]
        contents.append(f"- `{prefix}`: {', '.join(links)}")
        parts += [f"## `{prefix}`", *[entry(f"{prefix}.{name}", getattr(module, name)) for name in names]]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
