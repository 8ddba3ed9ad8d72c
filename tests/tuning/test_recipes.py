import re

import pytest
import torch

from tests.support import ROOT
from tkernels.catalog import OPS
from tkernels.launcher.kernel import Kernel
from tkernels.perf import benchmark
from tkernels.perf.steps import launches_of
from tkernels.templates.linear_head import kernels as head_kernels
from tkernels.tuning import recipes
from tkernels.tuning.recipes import Job

# Format version 1, spelled out: files like this one must stay readable.
CLEAN = """
version = 1
dtypes = ["float32", "bfloat16"]

[[sweep]]
ops = ["hinge_loss"]
shapes = [[4096]]

[[sweep]]
ops = ["mean"]
cases = ["first axis"]
dtypes = ["float16"]
shapes = [[64, 8]]
"""
JOBS = [
    Job("hinge_loss", "float labels", torch.float32, (4096,)),
    Job("hinge_loss", "float labels", torch.bfloat16, (4096,)),
    Job("mean", "first axis", torch.float16, (64, 8), turn=1),
]


@pytest.fixture
def load(tmp_path):
    def load(text, names=(), encoding="utf-8"):
        (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
        return recipes.load(tmp_path / "recipe.toml", names)

    return load


def test_a_recipe_as_people_save_and_type_it(load):
    assert load(CLEAN) == JOBS
    assert load(CLEAN.replace("\n", "\r\n"), encoding="utf-8-sig") == JOBS
    assert load(CLEAN.upper()) == JOBS
    assert load(CLEAN.replace('["hinge_loss"]', '" hinge_loss"').replace("[[4096]]", "4_096")) == JOBS


def test_a_short_recipe_needs_no_sweep_table_and_has_defaults(load):
    assert load('ops = ["mean"]') == [Job("mean", "whole", torch.float32, (size,)) for size in recipes.DEFAULT_SIZES]


@pytest.mark.slow
def test_every_case_has_default_shapes(load):
    for op in OPS.values():
        assert len(load(f"ops = {op.name!r}\ncases = {list(op.cases)}")) == 2 * len(op.cases)


def test_named_ops_filter_a_recipe(load):
    assert load(CLEAN, ["Mean"]) == JOBS[2:]
    with pytest.raises(ValueError, match="has no sweep for nll_loss"):
        load(CLEAN, ["nll_loss"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "shapes = [[64",
            "shape = [[64",
            "sweep 2: unknown key 'shape'; the known ones are 'ops', 'cases', 'dtypes', 'shapes'",
        ),
        ('"float16"', '"fp8"', "unknown value in 'dtypes', 'fp8'; the known ones are 'bfloat16', 'float16'"),
        ('"mean"', '"average"', "unknown value in 'ops', 'average'; the known ones are 'hinge_loss'"),
        ('"first axis"', '"columns"', "unknown value in 'cases', 'columns'; the known ones are 'whole'"),
        (
            '"hinge_loss"',
            '"nll_loss"',
            "'shapes' for nll_loss is rows, classes and any further axes, such as [13, 101]",
        ),
        ("[4096]", "[1e6]", "'shapes' holds positive whole numbers"),
        ("[4096]", "[0]", "'shapes' holds positive whole numbers"),
        ("[[4096]]", "[64, 8]", "'shapes' is ambiguous: write [[64, 8]] for one shape, or [[64], [8]] for several"),
        ("[4096]", "[10_000_000, 10_000_000]", "at most 2^40 elements"),
        ('"hinge_loss"]', '"mean"]\ncases = "outer axes"', "[4096] in 'shapes' does not suit the case 'outer axes'"),
        ("[[4096]]", "[]", "'shapes' is empty"),
        ('ops = ["mean"]', "", "sweep 2: 'ops' is missing; it lists some of 'hinge_loss'"),
        ("version = 1", "version = 3", "'version' is 3, and this release reads 1 and 2"),
        ('"mean"', "mean", "not valid TOML: Invalid value (at line 10"),
    ],
)
def test_a_bad_recipe_names_the_file_the_key_and_the_allowed_values(load, old, new, message):
    with pytest.raises(ValueError, match=f"recipe.toml: .*{re.escape(message)}"):
        load(CLEAN.replace(old, new))


def test_utf_16_is_named(load):
    with pytest.raises(ValueError, match="must be saved as UTF-8"):
        load(CLEAN, encoding="utf-16")


def test_our_recipe_covers_every_op():
    assert {job.op for job in recipes.load(ROOT / "autotune" / "shipped.toml")} == set(OPS)


@pytest.mark.slow
def test_our_recipe_reaches_each_kernel_of_the_linear_head():
    jobs = [job for job in recipes.load(ROOT / "autotune" / "shipped.toml") if job.shape == (4096, 1024, 151936)]
    calls = [benchmark.Job(job.spec, job.workload, job.shape) for job in jobs]
    reached = {launch.kernel.name for call in calls for _, launch in launches_of(call.op, call.arguments("meta"))}
    own = {value.name for value in vars(head_kernels).values() if isinstance(value, Kernel)}
    assert reached > own | {f"distill_{loss}_{step}" for loss in ("kl", "loss") for step in ("parts", "merge")}
