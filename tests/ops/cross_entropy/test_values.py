import math

import pytest
import torch
import torch.nn.functional as F

import tkernels as tk
from tests.ops.cross_entropy.oracle import (
    EVERY_OPTION,
    assert_close,
    both_ways,
    doubled,
    error,
    exact,
    labels,
    normal,
    step,
)
from tkernels.launcher.choose import choosing
from tkernels.launcher.plan import Gpu, planning_for
from tkernels.launcher.tilings import config
from tkernels.templates.rows.kernels import tilings


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def assert_both_ways_exact(backend, input, grad_output=0.75, **others):
    expected = exact({"input": input}, grad_output, **others)
    for actual in both_ways(backend, input, grad_output, **others):
        assert_close(actual, expected)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_it_is_torchs_with_weights_ignored_labels_and_smoothing(backend, reduction, probabilities):
    input, weight = normal(2, 7, 3, 5, device=backend.device), normal(7, device=backend.device).exp()
    target = normal(2, 7, 3, 5, seed=2).softmax(1) if probabilities else labels((2, 3, 5), 7)
    options = {"target": target.to(backend.device), "weight": weight, "reduction": reduction, "label_smoothing": 0.2}
    options |= {} if probabilities else {"ignore_index": 3}
    actual = backend.run(step, tk.cross_entropy, {"input": input}, **options)
    torch.testing.assert_close(actual, step(F.cross_entropy, {"input": input}, **options))


def test_a_single_row_needs_no_batch_axis(backend):
    input, target = normal(5, device=backend.device), backend.tensor(3)
    actual = backend.run(step, tk.cross_entropy, {"input": input}, target=target, reduction="none")
    torch.testing.assert_close(actual, step(F.cross_entropy, {"input": input}, target=target))


@pytest.mark.parametrize("input_too", [False, True])
def test_probabilities_that_require_a_gradient_get_one(backend, input_too):
    given = {"target": normal(3, 9, seed=2).softmax(1).to(backend.device), "input": normal(3, 9, device=backend.device)}
    others = {"weight": normal(9, device=backend.device).exp(), **EVERY_OPTION}
    others |= {} if input_too else {"input": given.pop("input")}
    assert_close(backend.run(step, tk.cross_entropy, given, 0.3, **others), exact(given, 0.3, **others))


@pytest.mark.parametrize("shape", [(3, 4099), (2, 9001), (2, 40, 3), *map(slow, [(2, 20001), (2, 150, 128)])], ids=str)
def test_rows_of_several_tiles_and_rows_that_programs_share(kernels, shape, monkeypatch):
    # The last two shapes are then split, in a quarter of the tiles that the real threshold would take.
    monkeypatch.setattr(tilings, "LONGEST_UNSPLIT", tilings.LONGEST_UNSPLIT // 4)
    target = labels(shape[:1] + shape[2:], shape[1], kernels.device)
    # The last class is in a row's ragged end.
    target.view(-1)[:2] = torch.tensor([-100, shape[1] - 1])
    weight = normal(shape[1], device=kernels.device).exp()
    assert_both_ways_exact(
        kernels, 3 * normal(*shape, device=kernels.device), target=target, weight=weight, **EVERY_OPTION
    )


@pytest.mark.slow_to_interpret
def test_a_vocabulary_of_102400(kernels):
    input = normal(2, 102400, device=kernels.device, dtype=torch.bfloat16)
    assert_both_ways_exact(kernels, input, target=kernels.tensor([102399, 65536]))


def test_a_shifted_slice_of_sequences_is_read_in_place(kernels):
    logits = normal(2, 4, 131, device=kernels.device, dtype=torch.bfloat16)
    assert_both_ways_exact(kernels, logits[:, :-1], target=labels((2, 3), 131, kernels.device), dim=-1)
    assert kernels.meter.launches == kernels.meter.kernel_launches


def test_each_token_takes_its_own_upstream_weight(backend):
    input, weights = normal(5, 70, device=backend.device), backend.tensor([0.0, 1e-3, 1.0, -2.0, 300.0])
    others = {"target": labels((5,), 70, backend.device), "reduction": "none"}
    _, grad = backend.run(step, tk.cross_entropy, {"input": input}, weights, **others)
    assert not grad[0].any()
    assert_close(grad[1:], exact({"input": input}, weights, **others)[1][1:])


def test_logits_that_feed_two_losses_are_unchanged_and_their_gradients_add(backend):
    input = normal(4, 33, device=backend.device)
    before, first, second = input.clone(), labels((4,), 33, backend.device), backend.tensor([0, 1, 2, 3])
    _, grad = step(lambda input: tk.cross_entropy(input, first) + 3 * tk.cross_entropy(input, second), {"input": input})
    assert torch.equal(input, before)
    assert_close([grad], [exact({"input": input}, target=first)[1] + exact({"input": input}, 3, target=second)[1]])


@pytest.mark.slow
def test_a_float16_mean_over_more_rows_than_float16_can_count(backend):
    def tall(kernel, problem, gpu):
        """The interpreter's time goes by programs."""
        return config(4, ROWS=2048, COLUMNS=4) if kernel.tiling is tilings.WHOLE_ROWS else None

    input = torch.zeros(70000, 4, dtype=torch.float16, device=backend.device)
    with choosing(tall):
        loss = tk.cross_entropy(input, labels((70000,), 4, backend.device))
    assert float(loss) == pytest.approx(math.log(4), rel=1e-6)


def test_under_a_float16_loss_scale_the_tiny_gradients_are_as_accurate_as_the_labels(backend):
    input, target = normal(4, 4000, dtype=torch.float16, device=backend.device), labels((4,), 4000, backend.device)
    others = {"target": target, "normalizer": 16384}
    _, expected = exact({"input": input}, 65536.0, **others)
    on_label = F.one_hot(target.cpu(), 4000).bool()
    for _, grad in (
        backend.run(step, tk.cross_entropy, {"input": input}, 65536.0, **others),
        backend.run(tk.fused.cross_entropy, input, grad_output=65536.0, **others),
    ):
        assert_close([grad.cpu()[on_label], grad.cpu()[~on_label]], [expected[on_label], expected[~on_label]], ulps=0.5)


def test_a_nearly_certain_label_keeps_its_small_gradient_in_bfloat16(backend):
    input = backend.tensor([[0.0, 8.0, 0.0]], torch.bfloat16)
    _, grad = backend.run(tk.fused.cross_entropy, input, backend.tensor([1]))
    assert float(grad[0, 1]) == pytest.approx(-2 / (2 + math.exp(8)), rel=2**-8)


def test_a_certain_label_keeps_every_digit_of_its_z_loss_gradient(backend):
    assert_both_ways_exact(backend, backend.tensor([[0.0, 40.0, 1.0]]), target=backend.tensor([1]), z_loss=1e-5)


@pytest.mark.parametrize("shape", [(6, 50), (300, 3), (3, 4100), slow((8200, 2))], ids=str)
def test_class_weights_do_not_divide_the_z_loss(backend, shape, monkeypatch):
    """In one program and in several, in shared rows, and with more labels than one program counts."""
    monkeypatch.setattr(tilings, "LONGEST_UNSPLIT", 4096)
    input, target = normal(*shape, device=backend.device), labels(shape[:1], shape[1], backend.device)
    weight, target[1] = normal(shape[1], device=backend.device).exp(), -100

    def by_hand(input):
        counted = input[target.cpu() != -100]
        return F.cross_entropy(input, target.cpu(), doubled(weight)) + 0.1 * counted.logsumexp(1).square().mean()

    expected = step(by_hand, {"input": doubled(input)}, 0.75)
    for actual in both_ways(backend, input, 0.75, target=target, weight=weight / 4096, z_loss=0.1):
        assert_close(actual, expected)


def test_rows_that_all_weigh_nothing_keep_their_z_loss_and_no_rows_have_none(backend):
    input, weight = normal(3, 9, device=backend.device), torch.zeros(9, device=backend.device)
    options = {"weight": weight, "z_loss": 0.1}
    expected = step(lambda input: 0.1 * input.logsumexp(1).square().mean(), {"input": doubled(input)})
    for actual in both_ways(backend, input, target=backend.tensor([0, 1, 2]), **options):
        assert_close(actual, expected)
    for rows in (3, 0):
        for loss, grad in both_ways(backend, input[:rows], target=backend.tensor([-100] * 3)[:rows], **options):
            assert loss == 0
            assert not grad.any()


@pytest.mark.parametrize(("classes", "label"), [(7, 3), (9001, 0), (9001, 9000), (100000, 54321)])
def test_a_row_that_is_minus_infinity_but_for_its_label_is_certain(backend, classes, label):
    input = torch.full((1, classes), -math.inf, device=backend.device)
    input[0, label] = -12.5
    target = backend.tensor([label])
    for loss, grad in (
        backend.value_and_grad(tk.cross_entropy, input, target),
        backend.run(tk.fused.cross_entropy, input, target),
    ):
        assert loss == 0
        assert not grad.any()


def test_a_class_of_probability_zero_may_be_masked(backend):
    input, target = backend.tensor([[0.0, -math.inf, 0.0]]), backend.tensor([[0.25, 0.0, 0.75]])
    loss, grad = backend.value_and_grad(tk.cross_entropy, input, target)
    assert float(loss) == pytest.approx(math.log(2))
    assert grad.tolist() == [[0.25, 0.0, -0.25]]


def test_a_masked_label_costs_infinity_and_a_row_without_any_logit_is_nan(backend):
    input = backend.tensor([[0.0, -math.inf], [-math.inf, -math.inf], [math.inf, 0.0], [0.0, math.nan]])
    losses = backend.run(tk.cross_entropy, input, backend.tensor([1, 0, 1, 0]), reduction="none")
    assert losses[0] == math.inf
    assert losses[1:].isnan().all()


def test_a_logit_scale_of_zero_gives_the_uniform_loss(backend):
    input = normal(3, 77, device=backend.device)
    loss, grad = backend.value_and_grad(tk.cross_entropy, input, labels((3,), 77, backend.device), logit_scale=0)
    assert float(loss) == pytest.approx(math.log(77))
    assert not grad.any()


@pytest.mark.parametrize("offset", [1e4, -1e4, 1e30])
def test_a_common_offset_costs_no_accuracy(backend, offset):
    input = normal(3, 300, device=backend.device) + offset
    assert_both_ways_exact(backend, input, target=labels((3,), 300, backend.device), label_smoothing=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("softcap", [0.05, 2.0, 1e4])
def test_a_cap_is_accurate_however_near_the_logits_come_to_it(backend, softcap, dtype):
    input, target = 3 * normal(4, 300, device=backend.device, dtype=dtype), labels((4,), 300, backend.device)
    # Torch's slope, 1 - tanh^2, cancels near the cap in float64 too.
    x = doubled(input) / softcap
    loss, grad = exact({"input": softcap * x.tanh()}, target=target)
    for actual in both_ways(backend, input, target=target, softcap=softcap):
        assert_close(actual, (loss, grad / x.cosh().square()))


@pytest.mark.parametrize("softcap", [47.0, 0.3, 30.0])
def test_a_logit_far_beyond_the_cap_has_no_slope(backend, softcap):
    """47 * (1 / 47) is not 1 in float32."""
    input, target = softcap * backend.tensor([[60.0, -60.0, 0.9, math.inf, -math.inf]]), backend.tensor([1])
    for _, grad in both_ways(backend, input, target=target, softcap=softcap):
        assert (grad != 0).tolist() == [[False, False, True, False, False]]


def test_a_label_near_the_cap_keeps_its_small_slope(backend):
    input = 2 * backend.tensor([[-3.0, 0.0], [-6.0, 0.0], [-9.0, 0.0], [-12.0, 0.0]])
    others = {"target": backend.tensor([0] * 4), "softcap": 2.0}
    _, grad = backend.run(step, tk.cross_entropy, {"input": input}, **others)
    torch.testing.assert_close(grad.cpu().double(), exact({"input": input}, **others)[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])
def test_ignored_rows_may_hold_anything_and_a_mean_over_none_is_zero(backend, options):
    input = backend.tensor([[math.nan] * 3, [-math.inf] * 3, [0.5, 1.0, 2.0]])
    loss, grad = backend.value_and_grad(tk.cross_entropy, input, backend.tensor([-100, -100, 1]), **options)
    assert not grad[:2].any()
    assert_close([loss, grad[2:]], exact({"input": input[2:]}, target=torch.tensor([1]), **options))
    loss, grad = backend.run(tk.fused.cross_entropy, input, backend.tensor([-100] * 3), **options)
    assert loss == 0
    assert not grad.any()


@pytest.mark.slow
def test_a_schedule_of_options_needs_no_new_graph_for_each_value(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.cross_entropy, backend="aot_eager", fullgraph=True)
    input, target = normal(3, 9, device=backend.device), labels((3,), 9, backend.device)
    for turn, factor in enumerate([1.0, 0.9, 0.8, 0.7]):
        options = {name: value * factor for name, value in EVERY_OPTION.items()}
        with torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
            actual = step(compiled, {"input": input}, target=target, **options)
        assert_close(actual, exact({"input": input}, target=target, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1; got 1.5"),
        ({"softcap": 0}, "softcap must be positive, or None; got 0"),
        ({"z_loss": -1e-4}, "z_loss must not be negative"),
        ({"logit_scale": math.inf}, "logit_scale must be finite"),
        ({"target": torch.zeros(2)}, r"an integer type if it holds labels; got torch.float32 of shape \[2\]"),
        ({"target": torch.zeros(2, 3), "ignore_index": 0}, "ignore_index needs labels"),
        ({"input": torch.zeros(2, 0)}, "at least one class"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tk.cross_entropy(**{"input": torch.zeros(2, 3), "target": torch.tensor([0, 1]), **options})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turn", "split"),
    [(turn, x is tilings.PARTS) for x in (tilings.WHOLE_ROWS, tilings.PARTS) for turn in range(len(x.space))],
)
def test_every_configuration_is_right_when_fused_in_place_and_when_split(kernels, turn, split, monkeypatch):
    def choose(kernel, problem, gpu):
        return kernel.tiling.space[turn % len(kernel.tiling.space)]

    classes = max(5 * tilings.WHOLE_ROWS.space[turn % len(tilings.WHOLE_ROWS.space)].kwargs["COLUMNS"] // 2, 130) | 1
    input = 3 * normal(3, classes, device=kernels.device)
    others = {"target": kernels.tensor([0, -100, classes - 1]), "weight": input[0].exp(), **EVERY_OPTION}
    expected = exact({"input": input}, **others)
    monkeypatch.setattr(tilings, "LONGEST_UNSPLIT", 0 if split else math.inf)
    with choosing(choose), planning_for(Gpu("small", 2)):
        loss, grad = kernels.run(tk.fused.cross_entropy, input, inplace=True, **others)
    assert ("cross_entropy_parts" in [event.name for event in kernels.meter.events]) == split
    assert max(error(loss, expected[0]), error(grad, expected[1])) < 1e-6
