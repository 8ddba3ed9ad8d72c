"""What the schedules' own devices could get wrong: shifts, the label's logit, spent buffers and merged divergences."""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tkernels as tk
from tests.linear_head.support import BFLOAT16, forcing, sketch
from tests.ops.cross_entropy.oracle import assert_close, doubled, error, exact, labels, normal, step
from tests.ops.tokens.oracle import assert_stats_rival_torch, by_torch, stats_step
from tkernels.catalog.distill import eager as unfused_distill
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch
from tkernels.ops.multi_margin import api as multi_margin
from tkernels.templates.linear_head import Limits, LinearHead, Request, held
from tkernels.templates.linear_head.layer import parse_layer
from tkernels.templates.linear_head.plan import length, padded
from tkernels.templates.linear_head.template import planning
from tkernels.templates.linear_head.tiles import add_matmul
from tkernels.templates.rows import RowOptions

# A budget that leaves some classes to be built again, and the options of each way to the head's gradient.
GRAD_IN_FORWARD = {"adding": {"memory_budget": 1500}, "keeping": {"memory_budget": 1500, "reduction": "none"}}
each_way = pytest.mark.parametrize("way", GRAD_IN_FORWARD)


def logits_as_a_layer(backend, logits, dtype):
    """The states pick columns of the head, so the products are exact."""
    tokens = len(logits)
    weight = torch.nn.functional.pad(logits.T, (0, 64 - tokens))
    return {"input": backend.tensor(torch.eye(tokens, 64), dtype), "linear_weight": backend.tensor(weight, dtype)}


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16], ids=str)
@each_way
def test_a_shift_that_rises_rescales_all_that_came_before(backend, monkeypatch, way, dtype):
    """Each token meets a logit just under the limit, and in another tile or block one just over it."""
    forcing(monkeypatch, way)
    near = 26.0 if dtype == BFLOAT16 else 4.0
    logits, options = torch.zeros(6, 331), {"target": backend.tensor([7] * 6), **GRAD_IN_FORWARD[way]}
    with planning() as plans:
        step(tk.linear_cross_entropy, logits_as_a_layer(backend, logits, dtype), **options)
    # The classes that are not stored come first, and then the stores in their order.
    last = plans[0][1].stored - 1
    assert (len(plans[0][1].stores) > 1, last < 320) == (True, True)
    for token, (under, over) in enumerate([(3, last), (last, 3), (320, 3), (3, 320), (320, 330), (330, 329)]):
        logits[token, under], logits[token, over] = near, near + 2.5
    leaves = logits_as_a_layer(backend, logits, dtype)
    _, *grads = backend.run(step, tk.linear_cross_entropy, leaves, **options)
    _, *wanted = exact(leaves, **options)
    assert_close(grads, wanted, ulps=1)
    torch.testing.assert_close(
        doubled(grads[1])[[3, last, 320], :4], wanted[1][[3, last, 320], :4], rtol=2**-6, atol=1e-6
    )


def test_a_shift_that_rises_within_a_row_rescales_its_earlier_blocks(kernels, monkeypatch):
    forcing(monkeypatch, "keeping")
    logits = torch.full((1, 4107), -40.0)
    logits[0, [5, 9, 3000, -1]] = torch.tensor([-30.0, -4.0, -1.0, 0.0])
    leaves, target = logits_as_a_layer(kernels, logits, BFLOAT16), kernels.tensor([5])
    *_, grad = kernels.run(step, tk.linear_cross_entropy, leaves, target=target)
    *_, wanted = exact(leaves, target=target)
    torch.testing.assert_close(doubled(grad)[[5, 9, 3000, -1]], wanted[[5, 9, 3000, -1]], rtol=2**-6, atol=0)


@pytest.mark.parametrize("softcap", [None, 45.0])
@each_way
def test_a_confident_token_keeps_its_loss_and_its_gradient(backend, monkeypatch, way, softcap):
    forcing(monkeypatch, way)
    logits, target = normal(2, 150, dtype=BFLOAT16).float(), backend.tensor([5, 149])
    logits[[0, 1], [5, 149]] = 32
    leaves, options = (
        logits_as_a_layer(backend, logits, BFLOAT16),
        {"target": target, "softcap": softcap, **GRAD_IN_FORWARD[way]},
    )
    loss, _, grad = backend.run(step, tk.linear_cross_entropy, leaves, **options)
    z = logits.double() if softcap is None else softcap * (logits.double() / softcap).tanh()
    others = (z - z.amax(1, True)).exp().scatter(1, target.cpu()[:, None], 0).sum(1)
    cap_grad = 1 if softcap is None else math.cosh(32 / softcap) ** -2
    assert float(loss.sum() if way == "keeping" else 2 * loss) == pytest.approx(float(others.sum()), rel=1e-4, abs=0)
    at_labels = doubled(grad)[[5, 149], [0, 1]] * (1 if way == "keeping" else 2)
    torch.testing.assert_close(at_labels, -others * cap_grad, rtol=2**-7, atol=0)


@each_way
def test_masked_classes_and_a_models_nan(backend, monkeypatch, way):
    forcing(monkeypatch, way)
    leaves = logits_as_a_layer(backend, normal(3, 150), torch.float32)
    options = {
        "target": backend.tensor([0, 149, 70]),
        "linear_bias": backend.tensor(torch.zeros(150)),
        **GRAD_IN_FORWARD[way],
    }
    options["linear_bias"][1:60] = options["linear_bias"][80:149] = -math.inf
    assert_close(backend.run(step, tk.linear_cross_entropy, leaves, **options), exact(leaves, **options))
    for wild in (math.nan, math.inf):
        options["linear_bias"][100] = wild
        assert all(x.isnan().any() for x in step(tk.linear_cross_entropy, leaves, **options))


@pytest.mark.parametrize("budget", [1, None])
def test_a_policy_ratio_is_1_whichever_schedule_each_side_takes(backend, budget):
    """Rounded to bfloat16, these labels' logits would move it by several percent."""
    given = {"input": 4 * normal(6, 24), "linear_weight": normal(101, 24, seed=2)}
    given = {name: backend.tensor(x, BFLOAT16) for name, x in given.items()}
    given |= {"target": labels((6,), 101, backend.device), "memory_budget": budget}
    old = tk.linear_token_stats(**given).log_prob
    for stats, trained in (((), "input"), (["entropy"], "input"), (["entropy"], "linear_weight")):
        new = tk.linear_token_stats(**given | {trained: given[trained].detach().requires_grad_()}, stats=stats).log_prob
        assert (new - old).abs().max() < 2e-5
    rounded = (given["input"] @ given["linear_weight"].T).float().log_softmax(1).gather(1, given["target"][:, None])
    assert (rounded[:, 0] - old).abs().max() > 0.01


def test_a_field_that_was_not_expected_in_the_loss_still_gets_its_gradient(kernels, monkeypatch):
    forcing(monkeypatch, "keeping")
    leaves = logits_as_a_layer(kernels, normal(6, 150), BFLOAT16)
    options = {"target": labels((6,), 150, kernels.device), "stats": tk.TokenStats._fields, "memory_budget": 1500}
    with planning() as plans:
        actual = kernels.run(stats_step, tk.linear_token_stats, leaves, used_in_loss="log_prob", **options)
    assert plans[0][1].stored > 0
    assert_stats_rival_torch(actual, leaves, **options)
    with pytest.raises(ValueError, match=r"used_in_loss must name some of log_prob, .*; got \['entropy'\]"):
        tk.linear_token_stats(**leaves, target=options["target"], used_in_loss=["entropy"])


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl"])
def test_a_kl_in_tiles_keeps_a_small_divergence_and_masked_classes(kernels, divergence):
    logits, options = 3 * normal(4, 150), {"divergence": divergence, "reduction": "none"}
    teacher = logits + 1e-3 * normal(4, 150, seed=1)
    teacher[0] = logits[0]
    bias = torch.zeros(150).index_fill(0, torch.arange(70), -math.inf)
    teacher = teacher + bias
    teacher[3, 100 if divergence == "reverse_kl" else 5] = -math.inf if divergence == "reverse_kl" else 0
    layer = logits_as_a_layer(kernels, logits, torch.float32) | {"linear_bias": kernels.tensor(bias)}
    losses = kernels.run(tk.linear_distill_loss, **layer, teacher=kernels.tensor(teacher), memory_budget=1, **options)
    assert "distill_kl_parts" in [event.name for event in kernels.meter.events]
    wanted = unfused_distill(logits[1:3, 70:].double(), teacher[1:3, 70:].double(), **options)
    assert (losses[0].item(), losses[3].item()) == (0, math.inf)
    # The short sum of q * log(q / p) would be off by tenths.
    assert error(losses[1:3], wanted) < 1e-3


def test_float32_logits_reach_stores_of_other_widths(backend, monkeypatch):
    forcing(monkeypatch, "keeping")
    leaves = {"input": normal(4, 64), "linear_weight": normal(1100, 64, seed=2) / 4}
    leaves = {name: backend.tensor(x, BFLOAT16) for name, x in leaves.items()}
    options = {"target": labels((4,), 1100, backend.device), "memory_budget": 16000}
    with planning() as plans:
        log_prob, *grads = stats_step(
            tk.linear_token_stats, leaves, ["log_prob"], logits_dtype=torch.float32, **options
        )
    assert len({padded(length(store.classes)) for store in plans[0][1].stores}) > 1
    wanted = by_torch({name: doubled(x) for name, x in leaves.items()}, ["log_prob"], target=options["target"].cpu())
    assert_close([log_prob], wanted[:1])
    assert_close(grads, wanted[-2:], ulps=1)


@pytest.mark.parametrize("budget", [1, None])
def test_a_label_does_not_break_a_tie_for_the_argmax(backend, budget):
    """Classes 3 and 70 are the same, and their logit is rounded down."""
    input, head = backend.tensor([[1.0, 1.0]], BFLOAT16), backend.tensor(torch.zeros(101, 2), BFLOAT16)
    head[[3, 70]] = backend.tensor([16.0, 0.03], BFLOAT16)
    found = tk.linear_token_stats(input, head, backend.tensor([70]), stats=["argmax"], memory_budget=budget)
    assert found.argmax.item() == 3


def test_a_formula_that_does_not_take_tiles_gets_whole_rows(kernels):
    """The largest margin names its rival by its column."""
    head = LinearHead(multi_margin.MAX, lambda max_class_weight, *_: max_class_weight)
    leaves = {"input": normal(4, 8, device=kernels.device), "linear_weight": normal(600, 8, device=kernels.device)}
    target = labels((4,), 600, kernels.device)

    def in_chunks(input, linear_weight):
        options = multi_margin.MultiMarginOptions(1.0, 600.0, False)
        layer = parse_layer(input, linear_weight, None)
        return head(layer, target, None, RowOptions(), lambda _: options, Limits(1), Request())[0]

    def whole(input, linear_weight):
        z = input @ linear_weight.T
        rivals = z.scatter(1, target.cpu()[:, None], -math.inf).amax(1)
        return (1 + rivals - z.gather(1, target.cpu()[:, None])[:, 0]).relu().mean()

    assert_close(step(in_chunks, leaves), step(whole, {name: doubled(x) for name, x in leaves.items()}))


def test_a_head_without_a_hidden_size_under_autocast(backend):
    with torch.autocast(backend.device, BFLOAT16):
        loss = tk.linear_cross_entropy(*map(backend.tensor, (torch.ones(2, 0), torch.ones(5, 0), [0, 4])))
    assert loss.item() == pytest.approx(math.log(5))


def leaves_and_options(backend, way):
    leaves = {"input": normal(6, 64), "linear_weight": normal(150, 64, seed=2) / 8}
    leaves = {name: backend.tensor(x, BFLOAT16).requires_grad_() for name, x in leaves.items()}
    return leaves, {"target": labels((6,), 150, backend.device), **GRAD_IN_FORWARD[way]}


@pytest.mark.slow_to_interpret
@each_way
def test_a_backward_that_finds_no_buffers_gives_the_same_bits(backend, monkeypatch, way):
    forcing(monkeypatch, way)
    leaves, options = leaves_and_options(backend, way)

    def loss():
        return tk.linear_cross_entropy(**leaves, **options).sum()

    def gradients(value):
        return torch.autograd.grad(value, list(leaves.values()), retain_graph=True)

    first = gradients(value := loss())
    found = [gradients(value), gradients(checkpoint(loss, use_reentrant=False))]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        found.append(gradients(loss()))
    for grads in found:
        torch.testing.assert_close(grads, first, rtol=0, atol=0)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("way", ["adding", "rows"])
def test_the_first_of_two_calls_on_one_head_gives_way(backend, monkeypatch, way):
    forcing(monkeypatch, way)
    leaves, options = leaves_and_options(backend, "adding")
    options["memory_budget"] *= 20 if way == "rows" else 1

    def twice(**given):
        return tk.linear_cross_entropy(**given, **options) + tk.linear_cross_entropy(**given, **options, z_loss=0.1)

    value = twice(**leaves)
    plain, again = ((value, *torch.autograd.grad(value, [*leaves.values()], retain_graph=True)) for _ in range(2))
    torch.testing.assert_close(again, plain, rtol=0, atol=0)
    wanted = [a + b for a, b in zip(exact(leaves, **options), exact(leaves, **options, z_loss=0.1), strict=True)]
    contexts = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([])}
    for found in (plain, step(lambda **given: checkpoint(twice, **given, **contexts), leaves)):
        assert_close(found[1:], wanted[1:], ulps=1)


def test_buffers_go_with_their_graph_and_need_no_collector(backend, monkeypatch):
    forcing(monkeypatch, "keeping")
    leaves, options = leaves_and_options(backend, "keeping")
    with mock.patch.object(held, "leave", wraps=held.leave) as leave:
        loss = tk.linear_cross_entropy(**leaves, **options)
    memory = weakref.ref(leave.call_args.args[1].grads.weight.untyped_storage())
    leave.reset_mock(), gc.collect(), gc.disable()
    try:
        assert memory() is not None
        del loss
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_narrow", "is_direct"),
    [
        (BFLOAT16, (8, 0), True, True),
        (BFLOAT16, (7, 5), False, False),
        (torch.float16, (7, 5), False, True),
        (torch.float16, (9, 0), True, False),
    ],
)
def test_factors_are_widened_where_cuda_has_no_product_into_float32(dtype, capability, accumulates_narrow, is_direct):
    class OnCuda(torch.Tensor):
        is_cuda = True

    def addmm(total, left, right, *, out_dtype, beta, out):
        assert (out_dtype, out is total) == (torch.float32, True)
        return out.addmm_(left.float(), right.float(), beta=beta)

    left, right, total = normal(3, 600, dtype=dtype), normal(600, 5, dtype=dtype), torch.full((3, 5), math.nan)
    with (
        mock.patch.object(torch, "addmm", wraps=addmm) as direct,
        mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
        mock.patch.object(torch._C, "_get_cublas_allow_fp16_accumulation", return_value=accumulates_narrow),
    ):
        for first in (True, False):
            add_matmul(total, left.as_subclass(OnCuda), right, first)
    assert direct.call_count == 2 * is_direct
    assert error(total, 2 * left.double() @ right.double()) < 1e-6
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::addmm.dtype_out", "CUDA") == bool(torch.version.cuda)


def test_the_sweeps_move_4_bytes_a_logit(interpreted, monkeypatch):
    forcing(monkeypatch, "adding")
    leaves = {"input": normal(4, 8, dtype=BFLOAT16), "linear_weight": normal(20001, 8, seed=2, dtype=BFLOAT16) / 4}
    with planning() as plans:
        interpreted.run(step, tk.linear_cross_entropy, leaves, target=labels((4,), 20001), memory_budget=60000)
    for name, classes in (("tile_powers", 20001), ("tile_grads", 20001 - plans[0][1].stored), ("place_labels", 0)):
        moved = [event.read + event.written for event in interpreted.meter.events if event.name == name]
        assert (len(moved) > 0, 4 * 4 * classes <= sum(moved) <= 4.05 * 4 * classes + 400) == (True, True)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("head", "dtype", "options", "most"),
    [
        ((768, 50257), BFLOAT16, {}, 16),
        ((768, 50257), torch.float16, {}, 16),
        ((3584, 256000), BFLOAT16, {"softcap": 30.0}, 28),
    ],
    ids=str,
)
def test_the_sweeps_have_wide_accesses_and_no_kernel_spills(interpreted, head, dtype, options, most):
    leaves = {"input": sketch(16384, head[0], dtype=dtype), "linear_weight": sketch(*head[::-1], dtype=dtype)}
    with recording() as found:
        step(tk.linear_cross_entropy, leaves, target=sketch(16384).long(), **options)
    for (name, _), launch in {(x.kernel.name, x.arguments.get("RAGGED")): x for x in found}.items():
        binary = compile_launch(launch, "sm_90")
        assert binary.spill_bytes == 0
        if name in ("tile_powers", "tile_grads", "copy_rows"):
            assert (binary.loads[128] > 0, binary.stores[128] > 0) == (True, True)
        if name in ("tile_powers", "tile_grads"):
            # Rescaling is rare, and ptxas may unroll it. What is left reads and writes each logit once.
            sweep, config = binary.usual_step, launch.plan.config
            assert binary.bits_moved(sweep) * 32 * config.num_warps == 2 * 16 * config.kwargs["COLUMNS"]
            assert 5 < len(sweep) * 32 * config.num_warps / config.kwargs["COLUMNS"] <= most
