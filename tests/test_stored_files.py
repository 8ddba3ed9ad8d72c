"""A file of each stored format, as the first release wrote it, opens whole."""

import json

import pytest
import torch

from tests.support import ROOT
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


@pytest.mark.parametrize(("kind", "name"), [(Report, "results-1.json"), (Record, "sweep-1.json")])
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
