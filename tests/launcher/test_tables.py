import importlib.util
import json
import warnings
from dataclasses import replace

import pytest
import torch
import triton

import tkernels as tk
from tests.cli.support import tkernels
from tests.support import HINGE, plainest
from tkernels.blocks import numerics
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans, override, plan, table_key
from tkernels.launcher.execute import recording
from tkernels.launcher.fingerprint import fingerprint
from tkernels.launcher.plan import H100, Gpu, Problem
from tkernels.launcher.tilings import config
from tkernels.ops.hinge import loss_fn
from tkernels.perf.steps import launches_of
from tkernels.templates.elementwise import kernels

PROBLEM = Problem((10**6,), torch.float32)
META = Sampler(torch.float32, "meta")
FILE = "nvidia-h100-80gb-hbm3.json"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    yield
    forget_plans()


@pytest.fixture
def store(tmp_path):
    def write(folder, content):
        path = tmp_path / folder / FILE
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        tables.read.cache_clear()
        forget_plans()
        return path

    return write


def table(block, **changes):
    """Format version 1, spelled out: files like this one must stay readable."""
    entry = {
        "kernel": "hinge_loss",
        "fingerprint": HINGE.fingerprint,
        "triton": table_key(HINGE, PROBLEM).triton,
        "dtype": "float32",
        "variant": "",
        "bucket": [2**20],
        "config": {"BLOCK": block, "num_warps": 8, "num_ctas": 1, "num_stages": 1},
    }
    return json.dumps({"version": 1, "entries": [entry | changes]}, indent=1).encode()


def chosen(problem=PROBLEM, gpu=H100):
    result = plan(HINGE, problem, gpu)
    return result.source, result.config.kwargs["BLOCK"]


def test_lookup_order(store):
    assert chosen() == ("heuristic", 2048)
    store("shipped", table(1024))
    assert chosen() == ("shipped table", 1024)
    store("user", table(4096))
    assert chosen() == ("user cache", 4096)
    with override(HINGE, config(8, BLOCK=8192)):
        assert chosen() == ("override", 8192)
    assert chosen() == ("user cache", 4096)


def test_an_op_launches_with_the_stored_configuration(store, interpreted):
    store("user", table(8192))
    with recording() as launches:
        tk.hinge_loss(torch.empty(600_000), torch.empty(600_000))
    assert (launches[0].plan.grid, launches[0].plan.keywords["num_warps"]) == ((74,), 8)


def test_an_entry_serves_its_gpu_only(store):
    store("user", table(4096))
    assert chosen(gpu=Gpu("NVIDIA H200", 132))[0] == "heuristic"


def test_the_exact_entry_comes_first_then_another_tritons_then_the_nearest_rows(store):
    def origin(*tables):
        entries = [entry for each in tables for entry in json.loads(each)["entries"]]
        store("shipped", json.dumps({"version": 1, "entries": entries}).encode())
        result = plan(HINGE, PROBLEM, H100)
        return result.origin, result.config.kwargs["BLOCK"]

    far, near = table(1024, bucket=[2**26]), table(2048, bucket=[2**18], triton="2.0")
    assert origin(far) == ("shipped table (bucket [67108864])", 1024)
    assert origin(far, near) == ("shipped table (Triton 2.0, bucket [262144])", 2048)
    assert origin(far, near, table(4096, triton="2.0")) == ("shipped table (Triton 2.0)", 4096)
    store("user", table(1024, triton="2.0"))
    assert origin(far, near, table(4096, triton="2.0")) == ("user cache (Triton 2.0)", 1024)
    assert origin(far, near, table(8192)) == ("shipped table", 8192)


def test_work_for_one_program_borrows_from_no_other_size(store):
    store("user", table(1024))
    assert [chosen(PROBLEM._replace(shape=(size,)))[0] for size in (8192, 8193)] == ["heuristic", "user cache"]


def test_explain_says_which_entry_serves_and_other_classes_get_none(store):
    def explained(shape):
        return tkernels("explain", "nll_loss", "--shape", shape).output

    launch = dict(launches_of(OPS["nll_loss"], plainest(OPS["nll_loss"]).make(META, (4096, 1000))))["backward"]
    entry = table_key(launch.kernel, launch.plan.problem)._replace(triton="2.0")._asdict()
    store("shipped", json.dumps({"version": 1, "entries": [entry | {"config": launch.plan.keywords}]}).encode())
    assert "shipped table (Triton 2.0)" in explained("4000,1001")
    assert "shipped table (Triton 2.0, bucket [4096, 1024])" in explained("300,1000")
    assert "shipped table" not in explained("4096,2000")


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "0"},
        {"dtype": "float16"},
        {"variant": "gradient"},
        {"config": {"BLOCK": 3}},
    ],
    ids=str,
)
def test_a_stale_entry_is_a_miss(store, change):
    store("shipped", table(1024))
    store("user", table(4096, **change))
    assert chosen() == ("shipped table", 1024)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_on_windows_reads_the_same(store, encoding):
    store("user", table(4096).decode().replace("\n", "\r\n").encode(encoding))
    assert chosen() == ("user cache", 4096)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"version": 1, "entr', "Unterminated string"),
        (b'{"version": 2}', "format version is 2, and this release reads 1"),
        (b'{"version": 1, "entries": [{}]}', "lacks the field 'kernel'"),
        (table(4096, bucket=["many"]), "cannot be interpreted as an integer"),
        (b"[]", "no format version"),
    ],
)
def test_an_unusable_table_warns_once_and_is_left_alone(store, content, cause):
    path = store("user", content)
    with pytest.warns(UserWarning, match=f"{FILE}, and leaves it alone: .*{cause}"):
        assert chosen()[0] == "heuristic"
    with warnings.catch_warnings(action="error"):
        assert chosen(PROBLEM._replace(shape=(5,)))[0] == "heuristic"
    assert path.read_bytes() == content


@pytest.mark.parametrize(("module", "name"), [(kernels, "pack_grad"), (loss_fn, "at_least")])
def test_the_fingerprint_covers_the_device_functions_that_a_kernel_or_its_formula_calls(monkeypatch, module, name):
    assert replace(HINGE).fingerprint == HINGE.fingerprint
    monkeypatch.setattr(module, name, triton.jit(numerics.divide.fn))
    assert replace(HINGE).fingerprint != HINGE.fingerprint


SOURCE = """
import triton
import triton.language as tl

STEP = tl.constexpr(2)

@triton.jit
def twice(x):
    return STEP * x

def kernel(out, LANES: tl.constexpr):
    first, second = [twice(lane) for lane in (0, 1)]
    tl.store(out, first - second, None)
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("", "", True),
        ("    return", "    # A comment.\n    return", True),
        ("    first,", '    """A docstring."""\n\n    first,', True),
        ("(out, first", "(\n        out,  first", True),
        ("first - second", "second - first", False),
        ("STEP * x", "STEP + x", False),
        ("constexpr(2)", "constexpr(2.0)", False),
        (", None)", ", False)", False),
    ],
)
def test_the_fingerprint_is_of_the_code_alone_under_any_python(tmp_path, old, new, same):
    (tmp_path / "toy.py").write_text(SOURCE.replace(old, new, 1))
    toy = importlib.util.module_from_spec(importlib.util.spec_from_file_location("toy", tmp_path / "toy.py"))
    toy.__spec__.loader.exec_module(toy)
    assert (fingerprint(toy.kernel) == "05c3a2bf8f5d1806") == same
