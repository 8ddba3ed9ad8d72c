import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DTYPES, HINGE, each_op, has_matmul
from tkernels.catalog.spec import Sampler
from tkernels.launcher.choose import plan, plan_on
from tkernels.launcher.execute import launch_kernel, recording
from tkernels.launcher.plan import GRID_LIMITS, H100, Gpu, Problem, Variant
from tkernels.ops.mean.kernels import ROW_MEANS
from tkernels.perf.steps import launches_of


def test_a_plan_is_frozen_and_reused():
    problem = Problem((10**6,), torch.float32)
    chosen = plan(HINGE, problem, H100)
    assert (chosen.grid, chosen.config.kwargs, chosen.source) == ((489,), {"BLOCK": 2048}, "heuristic")
    assert plan_on(HINGE, problem, torch.device("cpu")) is chosen
    with pytest.raises(dataclasses.FrozenInstanceError):
        chosen.grid = (1,)


@each_op(lambda op: not has_matmul(op))
@given(data=st.data())
def test_heuristics_stay_in_their_search_space_and_the_grid_limits(op, data):
    case = op.cases[data.draw(st.sampled_from(list(op.cases)))]
    size = st.integers(0, 34 // len(case.shape)).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
    shape = data.draw(st.tuples(*[size] * len(case.shape)))
    for _, launch in launches_of(op, case.make(Sampler(data.draw(st.sampled_from(DTYPES)), "meta"), shape)):
        space = launch.kernel.tiling.space_for(launch.plan.problem)
        assert (len(space) > 1, launch.plan.config in space) == (True, True)
        assert all(0 < size <= limit for size, limit in zip(launch.plan.grid, GRID_LIMITS, strict=False))


@pytest.mark.parametrize("gpu", [H100, Gpu("small", 20)])
@pytest.mark.parametrize(
    ("shape", "variant"), [((1, 2**26), "row_major"), ((2**23, 8), "row_major"), ((64, 2**20), "column_major")]
)
def test_large_means_fill_the_gpu_whatever_their_shape(gpu, shape, variant):
    row_tiles, splits = plan(ROW_MEANS, Problem(shape, torch.float32, Variant(variant)), gpu).grid
    assert row_tiles * splits >= 8 * gpu.multiprocessors
    assert splits <= 16 * gpu.multiprocessors


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="hinge_loss needs a grid of"):
        plan(HINGE, Problem((2**44,), torch.float32), H100)


def test_empty_work_launches_nothing():
    device = torch.device("cpu")
    with recording() as launches:
        launch_kernel(HINGE, plan_on(HINGE, Problem((0,), torch.float32), device), device)
    assert launches == []
