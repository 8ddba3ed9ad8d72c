"""What language models and segmentation launch: counted budgets on sm_90 code and meta tensors, and their values."""

import itertools

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, both_ways, exact, labels, normal
from tests.ops.cross_entropy.test_cost import launches, sketch
from tests.support import instructions_per_element
from tkernels.launcher.choose import choosing
from tkernels.launcher.execute import recording
from tkernels.launcher.plan import H100, Gpu, planning_for
from tkernels.offline.compiler import compile_launch
from tkernels.templates.rows.kernels.tilings import WHOLE_ROWS
from tkernels.tuning.race import line_up

BFLOAT16 = torch.bfloat16


def unproven():
    return choosing(lambda kernel, problem, gpu: next(iter(kernel.tiling.unproven(problem)), None))


@pytest.mark.slow_to_interpret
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
    assert launches(*sketch(300, 1000, dtype=dtype), softcap=cap)[0].plan.problem.variant.mode == formula


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("shape", "options", "limits"),
    [
        ((4096, 256000), {"softcap": 30.0}, (14, 18)),
        ((2**20, 150), {}, (20, 20)),
    ],
    ids=str,
)
def test_instructions_for_each_logit(interpreted, shape, options, limits):
    forward, _, backward, *_ = launches(*sketch(*shape), **options)
    for launch, limit in zip((forward, backward), limits, strict=True):
        assert instructions_per_element(launch) <= limit


@pytest.mark.slow
def test_a_fused_pass_over_150_classes_issues_less_than_the_two_passes(interpreted):
    def instructions(launch, held_tiles):
        binary, config = compile_launch(launch, "sm_90"), launch.plan.config
        assert binary.spill_bytes == 0
        repeats = -(-150 // config.kwargs["COLUMNS"]) - held_tiles - 1
        return (len(binary.opcodes) + repeats * sum(map(len, binary.loops))) * config.num_warps / config.kwargs["ROWS"]

    forward, backward, fused = (x for x in launches(*sketch(2**20, 150)) if "LAYOUT" in x.arguments)
    assert instructions(fused, 1) < instructions(forward, 0) + instructions(backward, 0)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(("classes", "options"), [(128256, {}), (50257, {}), (256000, {"softcap": 30.0})], ids=str)
def test_the_kernel_that_fetches_a_long_row_once_keeps_wide_accesses_and_does_not_spill(interpreted, classes, options):
    with recording() as found, unproven():
        tk.fused.cross_entropy(*sketch(4096, classes), **options)
    (trail,) = [x for x in found if x.kernel.name == "cross_entropy_rows"]
    binary = compile_launch(trail, "sm_90")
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
