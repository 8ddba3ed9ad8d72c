"""What language models and segmentation launch: counted budgets on sm_90 code and meta tensors, and their values."""

import itertools
import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, assert_rivals_torch, both_ways, exact, labels, normal, step
from tests.ops.cross_entropy.test_cost import launches, sketch
from tests.support import instructions_per_element
from tkernels.frames.linear_head import planner
from tkernels.frames.linear_head.planner import Plan, Sizes, Wanted
from tkernels.frames.rows.kernels.tilings import WHOLE_ROWS
from tkernels.launcher.choose import choosing
from tkernels.launcher.execute import recording
from tkernels.launcher.plan import H100, Gpu, planning_for
from tkernels.offline.compiler import compile_launch
from tkernels.tuning.race import line_up

BFLOAT16 = torch.bfloat16
TRAINED, FROZEN = Wanted(True, True, False), Wanted(True, False, False)


def unproven():
    return choosing(lambda kernel, problem, gpu: next(iter(kernel.tiling.unproven(problem)), None))


def head(interpreted, sizes, wanted=TRAINED, **options):
    """The products and the peak of a step on meta tensors."""
    tokens, hidden, classes, dtype = sizes
    input, weight = (torch.empty(rows, hidden, dtype=dtype, device="meta") for rows in (tokens, classes))
    given = {"input": input, "linear_weight": weight, "target": input.new_empty(tokens, dtype=torch.long)}
    leaves = {name: given.pop(name) for name in ("input", "linear_weight")[: 1 + wanted.weight]}
    interpreted.run(step, tk.linear_cross_entropy, leaves, **given, **options)
    return interpreted.meter.product_flops / (2 * tokens * hidden * classes), interpreted.meter.peak_bytes


@pytest.mark.parametrize(
    ("tokens", "reduction", "wanted", "products", "gigabytes"),
    [(8200, "none", TRAINED, 3, 3.3), (16384, "none", TRAINED, 4, 1.8), (16384, "mean", FROZEN, 2, 0.7)],
)
def test_products_and_peak_of_llamas_head(interpreted, tokens, reduction, wanted, products, gigabytes):
    found, peak = head(interpreted, Sizes(tokens, 4096, 128256, BFLOAT16), wanted, reduction=reduction)
    assert (found, peak <= gigabytes * 1e9) == (products, True)


def test_a_slice_takes_six_launches(interpreted):
    counts = []
    for slices in (16, 32):
        head(interpreted, Sizes(16384, 4096, slices * 8192, BFLOAT16), reduction="none")
        counts.append(interpreted.meter.launches)
    assert counts[1] - counts[0] == 6 * 16


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_other_schedule_has_as_few_products_and_a_lower_peak(interpreted, monkeypatch, reduction, dtype):
    shapes = [(2100, 896, 151936), (8200, 4096, 128256), (13000, 4096, 128256), (12000, 8192, 32000), (9000, 4096, 999)]
    for shape in shapes:
        sizes = Sizes(*shape, dtype)
        chosen = planner.choose(sizes, None, reduction, TRAINED, can_slice=True, is_sharded=False)
        products, peak = head(interpreted, sizes, reduction=reduction)
        assert planner.peak_bytes(sizes, chosen, TRAINED) == pytest.approx(peak, rel=0.01)
        for schedule in ("kept", *(["early"] if reduction == "mean" else ["sliced", "recomputed"])):
            with monkeypatch.context() as patch:
                rival = Plan(schedule, max(min(shape[1], 8192), 2048))
                patch.setattr(planner, "choose", lambda *_, rival=rival: rival)
                other_products, other_peak = head(interpreted, sizes, reduction=reduction)
            assert other_products > products or other_peak > 0.99 * peak, (shape, schedule)


@pytest.mark.parametrize("budget", [2**26, 2**27, 2**30])
def test_a_budget_bounds_a_slice_too(budget):
    sizes = Sizes(16384, 4096, 128256, BFLOAT16)
    plan = planner.choose(sizes, budget, "none", TRAINED, can_slice=True, is_sharded=False)
    assert plan.schedule == "sliced"
    assert 2 * sizes.tokens * max(part.stop - part.start for part in planner.slices(sizes, plan)) <= budget
    assert planner.choose(sizes, 2**26 - 1, "none", TRAINED, can_slice=True, is_sharded=False).schedule == "recomputed"


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "softcap": 30.0}, {"memory_budget": 140_000, "logit_scale": 12.0, "weight": True}],
    ids=["kept", "capped and unreduced", "early, with hopeless tokens"],
)
def test_the_linear_loss_sweeps_a_long_bfloat16_row_once(interpreted, options):
    classes = 32801
    leaves = {"input": normal(4, 8), "linear_weight": normal(classes, 8, seed=2), "linear_bias": normal(classes)}
    leaves = {name: leaf.bfloat16() for name, leaf in leaves.items()}
    options = {"target": torch.tensor([0, classes - 1, -100, 77]), **options}
    options |= {"weight": normal(classes).exp()} if "weight" in options else {}
    assert_rivals_torch(interpreted.run(step, tk.linear_cross_entropy, leaves, **options), leaves, **options)
    moved = sum(event.read + event.written for event in interpreted.meter.events if event.name == "one_sweep")
    assert 3 * 4 * classes < moved <= (math.inf if "logit_scale" in options else 4.1 * 4 * classes)


def test_one_sweep_keeps_a_confident_token_marks_a_bad_one_and_ignores_an_ignored_one(kernels):
    weight = kernels.tensor(normal(32776, 2, dtype=BFLOAT16) / 4)
    weight[5] = kernels.tensor([32.0, 0.0])
    input, target = kernels.tensor([[1.0, 0.0], [math.nan, 1.0]], BFLOAT16), kernels.tensor([5, -100])
    loss, *grads = step(tk.linear_cross_entropy, {"input": input, "linear_weight": weight}, target=target)
    others = (weight[:, 0].double() - 32).exp().index_fill(0, target[:1], 0).sum()
    assert math.isclose(loss, others, rel_tol=1e-5)
    assert math.isclose(grads[1][5, 0], -others, rel_tol=2**-6)
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(("label_logit", "softcap"), [(-30.0, None), (12.0, 15.0)])
def test_one_sweep_rescales_earlier_tiles_and_gives_the_label_the_caps_slope(kernels, label_logit, softcap):
    """Above a label of -30, class 9 still fits the first shift, and the last class does not."""
    weight = kernels.tensor(torch.full((32776, 1), -40.0), BFLOAT16)
    weight[[5, 9, -1], 0] = kernels.tensor([label_logit, 10.0, 14.0], BFLOAT16)
    leaves = {"input": kernels.tensor([[1.0]], BFLOAT16), "linear_weight": weight}
    options = {"target": kernels.tensor([5]), "softcap": softcap}
    *_, grad = kernels.run(step, tk.linear_cross_entropy, leaves, **options)
    assert "one_sweep" in [event.name for event in kernels.meter.events]
    *_, wanted = exact(leaves, **options)
    torch.testing.assert_close(grad[[5, 9, -1]].double().cpu(), wanted[[5, 9, -1]].cpu(), rtol=2**-6, atol=0)


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(5, 7), (3, 101), (3, 4, 9), (3, 9001), (2, 66001)], ids=str)
def test_the_short_soft_cap(kernels, shape, dtype):
    input = 9 * normal(*shape, dtype=dtype, device=kernels.device)
    target = labels(shape[:1] + shape[2:], shape[1], kernels.device)
    target[0], target[1] = shape[1] - 1, -100
    options = {"target": target, "weight": normal(shape[1], device=kernels.device).exp(), "softcap": 30.0}
    wanted_loss, wanted_grad = exact({"input": input}, logit_scale=-1.5, **options)
    for loss, grad in both_ways(kernels, input, logit_scale=-1.5, **options):
        assert abs(float(loss) - wanted_loss) <= 30 * 2**-20
        assert_close([grad], [wanted_grad], ulps=1)
    target[0] = shape[1]
    if kernels.name != "cuda":
        with kernels.stops("label"):
            tk.cross_entropy(input, **options)


@pytest.mark.parametrize("classes", [30522, 70000])
def test_a_bad_label_stops_a_row_that_fills_the_registers_or_is_split(kernels, classes):
    logits = kernels.tensor(torch.zeros(1, classes), BFLOAT16)
    with kernels.stops("label"):
        tk.fused.cross_entropy(logits, kernels.tensor([classes]), reduction="sum")


def test_the_short_soft_cap_with_the_first_class_as_label(kernels):
    input, options = 9 * normal(1, 9001, dtype=BFLOAT16, device=kernels.device), {"target": kernels.tensor([0])}
    _, wanted = exact({"input": input}, softcap=30.0, **options)
    for _, grad in both_ways(kernels, input, softcap=30.0, **options):
        assert_close([grad], [wanted], ulps=1)


@pytest.mark.parametrize(
    ("cap", "dtype", "formula"), [(60.0, BFLOAT16, "bounded"), (61.0, BFLOAT16, ""), (9.0, torch.float32, "")]
)
def test_only_16_bit_logits_under_a_cap_of_60_take_the_short_one(interpreted, cap, dtype, formula):
    assert launches(*sketch(300, 1000, dtype=dtype), softcap=cap)[0].plan.problem.variant.formula == formula


@pytest.mark.versions
@pytest.mark.parametrize(
    ("shape", "options", "limits"),
    [
        ((4096, 256000), {"softcap": 30.0}, (14, 18)),
        pytest.param((2**20, 100), {}, (20, 20), marks=pytest.mark.slow),
        pytest.param((2**20, 150), {}, (20, 20), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_instructions_for_each_logit(interpreted, shape, options, limits):
    forward, _, backward, *_ = launches(*sketch(*shape), **options)
    for launch, limit in zip((forward, backward), limits, strict=True):
        assert instructions_per_element(launch) <= limit


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(("classes", "options"), [(128256, {}), (50257, {}), (256000, {"softcap": 30.0})], ids=str)
def test_the_kernels_that_fetch_a_long_row_once_keep_wide_accesses_and_do_not_spill(interpreted, classes, options):
    (weight, _), (input, target) = sketch(classes, 64), sketch(4096, 64)
    with recording() as found, unproven():
        step(tk.linear_cross_entropy, {"input": input}, linear_weight=weight, target=target, **options)
        tk.fused.cross_entropy(*sketch(4096, classes), **options)
    *_, sweep, trail = [x for x in found if x.kernel.name in ("one_sweep", "cross_entropy_rows")]
    for binary in (compile_launch(launch, "sm_90") for launch in (sweep, trail)):
        assert (binary.spill_bytes, binary.loads[128] >= 4, binary.stores[128] >= 4) == (0, True, True)
    tile = trail.plan.keywords
    assert 2 * (classes + tile["LAG"] * tile["COLUMNS"]) <= 12e6
    assert all(word in compile_launch(trail, "sm_90").text("ptx") for word in (".release", ".acquire"))


def test_a_kernel_that_waits_is_tried_by_a_sweep_alone(interpreted):
    (launch,) = [x for x in launches(*sketch(4096, 128256)) if x.plan.problem.variant.gradient]
    waits = [
        ["LAG" in x.config for x in line_up(launch, H100, survives_a_hang=flag).candidates] for flag in (True, False)
    ]
    assert (waits[0][:2], any(waits[1])) == ([False, True], False)
    assert not any("LAG" in config.kwargs for config in WHOLE_ROWS.space)


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "softcap"), list(itertools.product(["mean", "none"], [None, 30.0]))[1:3])
def test_trailing_programs_in_their_order(interpreted, reduction, softcap):
    input, target = 3 * normal(3, 33001, dtype=BFLOAT16), torch.tensor([33000, -100, 9000])
    options = {"target": target, "reduction": reduction, "softcap": softcap}
    expected = exact({"input": input}, **options)
    with unproven(), planning_for(Gpu("tiny", 1)):
        assert_close(tk.fused.cross_entropy(input, inplace=True, **options), expected, ulps=16 if softcap else 2)
