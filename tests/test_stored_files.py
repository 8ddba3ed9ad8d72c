"""A file of each stored format, as each release wrote it, opens whole."""

import json
import pickle
import pkgutil

import pytest
import torch

import tkernels as tk
from tests.support import ROOT
from tkernels.catalog import OPS
from tkernels.launcher import tables
from tkernels.perf.results import Report
from tkernels.tuning import recipes
from tkernels.tuning.record import Record

STORED = ROOT / "tests" / "stored"
RENAMED = {"ceilings": "peaks", "floor_bytes": "min_traffic", "product_flops": "matmul_flops"}


def assert_holds(whole, part):
    """A later release may add fields."""
    if isinstance(part, dict):
        for key in part.keys() - {"version"}:
            assert_holds(whole[RENAMED.get(key, key)], part[key])
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == part


@pytest.mark.parametrize(
    ("kind", "name"), [(Report, "results-1.json"), (Report, "results-1-later.json"), (Record, "sweep-1.json")]
)
def test_a_report_and_a_record_are_saved_again_with_all_that_they_held(tmp_path, kind, name):
    kind.load(STORED / name).save(tmp_path / name)
    assert_holds(*(json.loads((folder / name).read_text()) for folder in (tmp_path, STORED)))


def test_a_table():
    ((key, entry),) = tables.read(STORED / "table-1.json").items()
    assert key == ("nll_forward", "d9bbc4b1b3f4b738", "3.8", "float32", "", (65536,))
    assert entry["config"] == {"BLOCK": 512, "num_warps": 8, "num_ctas": 1, "num_stages": 1}


def test_a_recipe():
    jobs = recipes.load(STORED / "recipe-1.toml")
    assert (len(jobs), jobs[0][:4], jobs[-1][:4]) == (
        57,
        ("cross_entropy", "rows", torch.bfloat16, (4096, 128256)),
        ("match_boxes", "per prediction", torch.float32, (32, 8732)),
    )


def test_a_recorded_recipe():
    jobs = recipes.load(STORED / "recipe-2.toml")
    assert [(job.op, job.shape, job.frozen) for job in jobs] == [
        ("linear_cross_entropy", (40, 16, 300), ("linear_weight",)),
        ("hinge_loss", (40, 16), ()),
        ("token_stats", (40, 300), ()),
    ]
    assert [dict(job.options) for job in jobs[:2]] == [{"softcap": 30.0}, {"squared": True}]


def test_the_cases_that_a_recipe_may_name():
    """The first is the one that a recipe gets if it names none."""
    for name, cases in json.loads((STORED / "cases-2.json").read_text()).items():
        assert (set(cases) - set(OPS[name].cases), cases[0]) == (set(), next(iter(OPS[name].cases)))


def test_every_public_function_and_record_by_its_former_path():
    stored = pickle.loads((STORED / "pickles-2" / "functions.pickle").read_bytes())
    assert len(stored) > 30
    for name, function in stored.items():
        assert function is pkgutil.resolve_name(name) is pickle.loads(pickle.dumps(function))
        assert b"tkernels.ops" not in pickle.dumps(function)


def test_records_load_without_weights_only_false(tmp_path):
    records = torch.load(STORED / "pickles-2" / "records.pt")
    torch.save(records, tmp_path / "again.pt")
    assert [type(x) for x in torch.load(tmp_path / "again.pt").values()] == [getattr(tk, name) for name in records]


def test_a_module_of_a_later_release_is_refused():
    module = tk.nn.HingeLoss()
    with pytest.raises(ValueError, match="a later release"):
        module.__setstate__(module.__getstate__() | {"_tkernels_version": 99})
