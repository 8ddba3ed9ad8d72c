"""Counted budgets, in bfloat16, for forward plus backward with a mean."""

import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import EVERY_OPTION, labels, normal, step
from tests.support import DTYPES, each_dtype
from tkernels.launcher.execute import recording
from tkernels.launcher.plan import H100, Gpu, planning_for
from tkernels.offline.compiler import compile_launch


def launches(input, target, **options):
    with recording() as found:
        step(tk.cross_entropy, {"input": input}, target=target, **options)
        tk.fused.cross_entropy(input, target, **options)
    return found


def sketch(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta"), torch.empty(shape[:1] + shape[2:], device="meta").long()


@pytest.mark.parametrize("classes", [1000, 32768, 50257, pytest.param(128256, marks=pytest.mark.slow)])
def test_bytes_and_launches(interpreted, classes):
    input, target, grad_output = normal(2, classes, dtype=torch.bfloat16), labels((2,), classes), torch.tensor(0.3)
    # Two rows are to this GPU what hundreds are to a real one.
    with planning_for(Gpu("tiny", 1)):
        interpreted.run(step, tk.cross_entropy, {"input": input}, grad_output, target=target)
        assert 4 * input.numel() < interpreted.meter.bytes <= 6.1 * input.numel()
        assert interpreted.meter.launches <= 3
        interpreted.run(tk.fused.cross_entropy, input, target, grad_output=grad_output)
    distinct = sum(event.distinct for event in interpreted.meter.events)
    assert 4 * input.numel() < (interpreted.meter.bytes if classes <= 32768 else distinct) <= 4.1 * input.numel()


def test_ignored_rows_are_not_read(interpreted):
    interpreted.run(tk.cross_entropy, normal(4, 1000), torch.tensor([-100, 5, -100, -100]))
    assert 4000 < interpreted.meter.bytes < 4200


@pytest.mark.parametrize(
    "shape", [(2**20, 10), (8, 262144), (263, 262144), (4096, 50257), (8, 21, 512, 512), (2, 150, 128, 128)], ids=str
)
def test_any_shape_fills_the_gpu_in_at_most_four_launches(interpreted, shape):
    input, target = sketch(*shape)
    with recording() as through_autograd:
        step(tk.cross_entropy, {"input": input}, target=target)
    with recording() as fused:
        tk.fused.cross_entropy(input, target)
    for found in (through_autograd, fused):
        assert 2 <= len(found) <= 4
        assert (
            min(math.prod(x.plan.grid) for x in found if x.kernel.name.endswith(("rows", "parts", "backward")))
            >= H100.multiprocessors
        )


@pytest.mark.parametrize("shape", [(2**20, 10), (263, 262144), (4096, 50257)], ids=str)
def test_a_z_loss_beside_class_weights_takes_no_more_than_four_launches(interpreted, shape):
    input, target = sketch(*shape)
    options = {"target": target, "weight": input.new_empty(shape[1]), "z_loss": 1e-4}
    interpreted.run(step, tk.cross_entropy, {"input": input}, input.new_empty((), dtype=torch.float32), **options)
    assert interpreted.meter.launches <= 4
    interpreted.run(tk.fused.cross_entropy, input, **options)
    assert interpreted.meter.launches <= 4


@pytest.mark.versions
def test_a_shifted_slice_of_an_odd_vocabulary_keeps_wide_accesses(interpreted):
    logits = torch.empty(8, 1024, 50257, dtype=torch.bfloat16, device="meta")
    found = launches(logits[:, :-1], torch.empty(8, 1023, dtype=torch.long, device="meta"), dim=-1)
    (backward,) = [compile_launch(x, "sm_90") for x in found if x.kernel.name == "cross_entropy_backward"]
    assert (backward.loads[128], backward.stores[128], backward.spill_bytes) == (2, 2, 0)


@pytest.mark.versions
@pytest.mark.parametrize("smoothing", [0.0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_the_forward_streams_a_long_row_without_a_barrier(interpreted, smoothing):
    forward, *_ = launches(*sketch(4096, 50257), label_smoothing=smoothing)
    loop = compile_launch(forward, "sm_90").busiest_loop
    assert not [opcode for opcode in loop if opcode.startswith(("BAR", "SHFL"))]
    assert sum(opcode.startswith("MUFU.EX2") for opcode in loop) == 16 + 1
    assert len(loop) <= 16 * (20 if smoothing else 12)


@pytest.mark.slow
@pytest.mark.versions
def test_the_longest_ragged_row_that_registers_hold_does_not_spill(interpreted):
    with recording() as found:
        tk.fused.cross_entropy(*sketch(524, 30522), reduction="sum")
    (launch,) = [x for x in found if x.kernel.name == "cross_entropy_rows"]
    assert launch.plan.config.kwargs["COLUMNS"] == 32768
    assert compile_launch(launch, "sm_90").spill_bytes == 0


@pytest.mark.slow
@pytest.mark.versions
@each_dtype
def test_every_option_on_an_odd_vocabulary_compiles_without_spills(interpreted, dtype):
    input, target = sketch(4096, 50257, dtype=dtype)
    found = launches(input, target, weight=input.new_empty(50257), **EVERY_OPTION)
    assert {compile_launch(launch, "sm_90").spill_bytes for launch in found} == {0}


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("turn", "shape"),
    list(enumerate([(4097, 32000), (2**20 + 1, 10), (9, 262145), (4097, 8191), (9, 21, 513, 513), (3, 150, 128, 128)])),
    ids=str,
)
@pytest.mark.parametrize("rich", [False, True])
def test_each_way_to_share_out_rows_compiles_without_spills(interpreted, turn, shape, rich):
    input, target = sketch(*shape, dtype=DTYPES[(turn + 1 + 2 * rich) % 4])
    options = {"weight": input.new_empty(shape[1]), **EVERY_OPTION} if rich else {}
    found = launches(input, target, **options)
    assert {compile_launch(launch, "sm_90").spill_bytes for launch in found} == {0}
    if rich:
        # The last launch that reads logits has the gradient's code and, unless rows are split, the loss's too.
        *_, richest = (launch for launch in found if "LAYOUT" in launch.arguments)
        assert compile_launch(richest, ("sm_80", "sm_100", "gfx942")[turn % 3]).registers > 0
