"""What only a fresh process can show."""

import ast
import graphlib
import inspect
import os
import re
import subprocess
import sys
import textwrap

import pytest

import tkernels as tk
from tests.support import ROOT


def python(*words, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    done = subprocess.run([sys.executable, *words], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(code, **variables):
    return python("-c", textwrap.dedent(code), **variables)


@pytest.mark.slow
def test_import_loads_only_the_ops():
    loaded = script("import sys, tkernels; print(*sys.modules)").split()
    unwanted = (
        "matplotlib",
        "typer",
        "torchvision",
        "transformers",
        "tkernels.cli",
        "tkernels.offline",
        "tkernels.perf",
    )
    assert "tkernels.nn" in loaded
    assert [name for name in loaded if name.startswith(unwanted)] == []


@pytest.mark.slow
def test_without_triton_the_reference_runs_and_the_rest_says_why_not():
    output = script("""
        import sys
        sys.modules["triton"] = None
        import torch, tkernels as tk
        from tkernels.cli import app
        from typer.testing import CliRunner

        print(tk.fused.hinge_loss(torch.tensor([0.25]), torch.tensor([1])))
        print(tk.linear_cross_entropy(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([1])))
        print(CliRunner().invoke(app, ["doctor"]).output, CliRunner().invoke(app, ["bench"]).output)
        tk.configure(backend="triton")
        try:
            tk.mean(torch.ones(1))
        except RuntimeError as error:
            print(error)
    """)
    assert "(tensor(0.7500), tensor([-1.]))" in output
    assert "tensor(1.3863)" in output
    assert re.search("triton +not installed", output)
    assert "this command needs Triton" in output
    assert "the 'triton' backend needs Triton" in output


@pytest.mark.slow
def test_kernels_run_and_are_metered_with_triton_interpret_set():
    code = """
        import torch, tkernels as tk
        from tests.support import Backend, assert_step_accurate, plainest
        from tkernels.catalog import OPS

        tk.configure(backend="triton", check=False)
        backend = Backend("interpreted")
        for op in OPS.values():
            assert_step_accurate(backend, op, backend.arguments(plainest(op), torch.bfloat16))
            assert backend.meter.bytes > 0
        print(type(tk.ops.hinge.loss_fn.loss_and_grad).__name__)
    """
    assert script(code, TRITON_INTERPRET="1") == "InterpretedFunction\n"


@pytest.mark.slow
def test_runs_as_a_module():
    assert "cache folder" in python("-m", "tkernels", "doctor")


@pytest.mark.exhaustive
def test_the_svm_example_reaches_liblinears_optimum():
    output = python("examples/train_svm.py")
    reached, optimum = map(float, re.findall(r"^(?:tkernels|LIBLINEAR) +\w+ +([\d.]+)", output, re.MULTILINE))
    assert "through the Triton kernels" in output
    assert optimum == pytest.approx(26.526352, abs=1e-6)
    assert optimum <= reached < optimum * 1.001


def test_no_imports_go_in_a_circle():
    """Those inside functions count too. A package may import its own modules, which import their siblings by name."""
    paths = {".".join(x.relative_to(ROOT).with_suffix("").parts): x for x in (ROOT / "tkernels").rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    imports = {
        name: {
            inner if (inner := f"{node.module}.{alias.name}") in modules else node.module
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, path in modules.items()
    }
    assert set(graphlib.TopologicalSorter(imports).static_order()) >= set(modules)


def test_each_public_name_shows_its_source():
    for home in (tk, tk.fused, tk.nn, tk.distributed, tk.custom):
        for name in home.__all__:
            if callable(value := getattr(home, name)):
                assert re.search(rf"(def|class) (fused_)?{name}\b", inspect.getsource(value))
