import json
import warnings

import pytest
import torch
import triton

import tkernels as tk
from tkernels.blocks import numerics
from tkernels.launcher import tables
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Kernel, override, plan, table_key
from tkernels.launcher.plan import H100, Gpu, Problem
from tkernels.launcher.schedules import config
from tkernels.ops.hinge import kernels
from tkernels.ops.hinge.kernels import HINGE

PROBLEM = Problem((10**6,), torch.float32, "forward")
FILE = "nvidia-h100-80gb-hbm3.json"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    yield
    plan.cache_clear()


@pytest.fixture
def store(tmp_path):
    def write(folder, content):
        path = tmp_path / folder / FILE
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        tables.read.cache_clear()
        plan.cache_clear()
        return path

    return write


def table(block, **changes):
    """Format version 1, spelled out: files like this one must stay readable."""
    entry = {
        "kernel": "hinge",
        "fingerprint": HINGE.fingerprint,
        "triton": table_key(HINGE, PROBLEM).triton,
        "dtype": "float32",
        "variant": "forward",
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


def test_an_entry_serves_its_bucket_and_its_gpu_only(store):
    store("user", table(4096))
    sizes = [2**19, 2**19 + 1, 2**20, 2**20 + 1]
    assert [chosen(PROBLEM._replace(shape=(size,)))[0] == "user cache" for size in sizes] == [
        False,
        True,
        True,
        False,
    ]
    assert chosen(gpu=Gpu("NVIDIA H200", 132))[0] == "heuristic"


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "0"},
        {"triton": "2.0"},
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


def test_the_fingerprint_covers_the_device_functions_that_a_kernel_calls(monkeypatch):
    assert Kernel(HINGE.function, HINGE.schedule).fingerprint == HINGE.fingerprint
    monkeypatch.setattr(kernels, "at_least", triton.jit(numerics.divide.fn))
    assert Kernel(HINGE.function, HINGE.schedule).fingerprint != HINGE.fingerprint
