"""A hash of what a kernel computes, which tells whether a tuned entry is still for that kernel.

It covers the syntax tree, so comments, docstrings and line breaks do not count. It must also be the same under every
Python, because a table is swept under one and used under another, and `ast.dump` is not.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from tkernels._triton import triton


def fingerprint(*functions: Any) -> str:
    """Changes with the code of the `functions`, or of any device function or constant that they use."""
    seen: set[Any] = set()
    words = [word for function in functions for word in _with_dependencies(function, seen)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def _with_dependencies(function: Any, seen: set[Any]) -> Iterator[str]:
    seen.add(function)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    yield from _words(tree)
    for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
        value = function.__globals__.get(name)
        if isinstance(value, triton.language.constexpr):
            yield repr(value.value)
        elif isinstance(value, triton.KernelInterface) and value.fn not in seen:
            yield from _with_dependencies(value.fn, seen)


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield f"{type(node).__name__}("
        # A newer Python has more fields, which older code leaves empty.
        for name, value in sorted(ast.iter_fields(node)):
            if value is not None and value != []:
                yield name
                yield from _words(value)
        yield ")"
