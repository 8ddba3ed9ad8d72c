import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_rivals, doubled, error, labels, normal, step
from tests.ops.tokens.oracle import DIVERGENCES, FIELDS, exact_divergence, plain_stats
from tests.support import assert_step_accurate
from tkernels.catalog import OPS
from tkernels.catalog.distill import eager
from tkernels.launcher.choose import choosing

each_divergence = pytest.mark.parametrize("divergence", DIVERGENCES)


def unreduced(backend, student, teacher, **options):
    leaves = {"input": student.to(backend.device)}
    return backend.run(step, tk.distill_loss, leaves, teacher=teacher.to(backend.device), reduction="none", **options)


def assert_exact(backend, divergence, student, teacher, within=1e-5):
    losses, grad = unreduced(backend, student, teacher, divergence=divergence)
    for loss, grads, *rows in zip(losses, grad, student, teacher, strict=True):
        value, wanted = exact_divergence(divergence, *rows)
        assert math.isclose(loss, value, rel_tol=within)
        assert error(grads, wanted) <= within


@pytest.mark.slow_to_interpret
@each_divergence
def test_near_equal_models(backend, divergence):
    """Their KL is about 4e-7. A normaliser's rounding is 1e-4 of a gap, and enters the slopes and the TVD as such."""
    student = 3 * normal(4, 301) + 10
    teacher = student + 1e-3 * normal(4, 301, seed=1)
    assert_exact(backend, divergence, student, teacher, within=1e-3)
    if divergence != "tvd":
        losses, _ = unreduced(backend, student, teacher, divergence=divergence)
        exact = [exact_divergence(divergence, *rows)[0] for rows in zip(student, teacher, strict=True)]
        assert error(losses, torch.tensor(exact, dtype=torch.float64)) < 1e-5


@pytest.mark.slow_to_interpret
@each_divergence
def test_a_divergence_is_never_negative_and_is_zero_for_equal_logits(backend, divergence):
    student = 3 * normal(64, 67)
    teacher = torch.where(normal(64, 67, seed=1) > 0, student.nextafter(student + 1), student)
    assert (unreduced(backend, student, teacher, divergence=divergence)[0] >= 0).all()
    student[:, :9] = -math.inf
    beta = 0.3 if divergence == "jsd" else None
    losses, grad = unreduced(backend, student, student, divergence=divergence, temperature=0.7, beta=beta)
    assert (bool(losses.any()), bool(grad.any())) == (False, False)


@each_divergence
def test_classes_that_both_rule_out_add_nothing(backend, divergence):
    student, teacher = normal(2, 40), normal(2, 40, seed=1)
    student[:, :20] = teacher[:, :20] = -math.inf
    # Each KL also takes a class that only its first distribution rules out, and the others any.
    (student if divergence == "reverse_kl" else teacher)[1, 25] = -math.inf
    if divergence in ("jsd", "tvd"):
        student[1, 30] = -math.inf
    assert_exact(backend, divergence, student, teacher)


def test_a_kl_is_infinite_where_only_its_second_distribution_is_zero(backend):
    """Even if the first is too small there for float32."""
    narrow, wide = torch.tensor([[0.0, -math.inf]] * 2), torch.tensor([[0.0, 0.0], [0.0, -200.0]])
    losses, grad = unreduced(backend, narrow, wide)
    assert (losses.tolist(), grad.tolist()) == ([math.inf] * 2, [[0.5, -0.5], pytest.approx([0, 0], abs=1e-37)])
    assert unreduced(backend, wide, narrow, divergence="reverse_kl")[0].tolist() == [math.inf] * 2
    labelled = {"target": backend.tensor([0, 0]), "hard_weight": 1.0, "divergence": "reverse_kl"}
    assert unreduced(backend, wide, narrow, **labelled)[1].tolist() == [[-0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("beta", [0.5, 0.1, 1e-6, 1 - 1e-9])
def test_jsd_with_logits_150_apart(backend, beta):
    student, teacher = normal(2, 9), normal(2, 9, seed=1)
    student[0, 0], teacher[0, 1], student[1, 2] = 150, 150, -150
    losses, grad = unreduced(backend, student, teacher, divergence="jsd", beta=beta)
    exact = [exact_divergence("jsd", *rows, beta) for rows in zip(student, teacher, strict=True)]
    assert losses.tolist() == pytest.approx([value for value, _ in exact], rel=1e-5)
    assert error(grad, torch.stack([grads for _, grads in exact])) < 1e-5


@each_divergence
def test_two_confident_models_keep_their_digits(backend, divergence):
    student, teacher = normal(2, 33), normal(2, 33, seed=1)
    student[:, 5], teacher[:, 5] = torch.tensor([20.0, 30.0]), torch.tensor([23.0, 28.0])
    assert_exact(backend, divergence, student, teacher)


@pytest.mark.parametrize(("beta", "advice"), [(0, "'kl'"), (1, "'reverse_kl'")])
def test_beta_at_an_end_is_refused_with_the_divergence_to_use(beta, advice):
    with pytest.raises(ValueError, match=f"beta must lie strictly between 0 and 1.*divergence={advice}"):
        tk.distill_loss(torch.zeros(1, 2), torch.zeros(1, 2), divergence="jsd", beta=beta)


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl", "tvd"])
def test_beta_is_refused_where_it_has_no_effect(divergence):
    x = torch.zeros(2, 2)
    calls = {tk.distill_loss: [x] * 2, tk.fused.distill_loss: [x] * 2, tk.linear_distill_loss: [x] * 3}
    for call, given in (calls | {tk.nn.DistillLoss: [], tk.nn.LinearDistillLoss: []}).items():
        with pytest.raises(ValueError, match="beta needs divergence='jsd'"):
            call(*given, divergence=divergence, beta=0.5)


@pytest.mark.parametrize("divergence", ["kl", "jsd"])
def test_a_stored_module_with_a_beta_keeps_its_loss(divergence):
    module, logits = tk.nn.DistillLoss(divergence=divergence), (normal(2, 5), normal(2, 5, seed=1))
    module.__setstate__(vars(module) | {"beta": 0.25})
    torch.testing.assert_close(module(*logits), eager(*logits, None, divergence, 0.25))


@pytest.mark.parametrize("kind", ["logits", "head", "top-k"])
def test_a_teacher_from_inference_mode(backend, kind):
    """Its outputs' buffers are reused before the backward."""
    leaves, tensors = heads(backend.device, torch.float32)

    def make():
        head = [x.clone() for x in tensors]
        logits = torch.nn.functional.linear(*head)
        top_k = tk.TopKTeacher(*logits.log_softmax(-1).topk(2)[::-1])
        return {"logits": logits, "head": tk.LinearTeacher(*head), "top-k": top_k}[kind], [head[0], logits, *top_k]

    def loss(teacher, outputs, **leaves):
        if kind == "head":
            found = tk.linear_distill_loss(**leaves, teacher=teacher, reduction="none", memory_budget=4200)
        else:
            found = tk.distill_loss(torch.nn.functional.linear(*leaves.values()), teacher)
        with torch.inference_mode():
            for output in outputs:
                output.zero_()
        return found

    with torch.inference_mode():
        teacher, outputs = make()
    with tk.configure(backend="reference"):
        expected = step(loss, leaves, teacher=make()[0], outputs=[])
    torch.testing.assert_close(step(loss, leaves, teacher=teacher, outputs=outputs), expected)


@pytest.mark.slow_to_interpret
def test_a_long_row_with_a_teacher_of_another_type_and_layout(backend):
    student, target = 2 * normal(3, 66001, dtype=torch.bfloat16), torch.tensor([66000, -100, 1])
    teacher = 2 * normal(66001, 3, seed=1).T
    student[1], teacher[1] = math.nan, math.nan
    options = {"temperature": 2.0, "hard_weight": 0.25}
    actual = unreduced(backend, student, teacher, target=target.to(backend.device), **options)
    student[1], teacher[1], options = 0, 0, {**options, "target": target, "reduction": "none"}
    theirs, exact = (step(eager, {"input": x}, teacher=teacher, **options) for x in (student, student.double()))
    assert_rivals(actual, theirs, exact)


def test_stats_are_the_students_at_its_temperature_and_come_before_the_logits_are_overwritten(backend):
    student, teacher = (normal(2, 3, 33, device=backend.device, seed=seed) for seed in (0, 1))
    options = {"target": labels((2, 3), 33, backend.device), "temperature": 2.0, "softcap": 3.0}
    expected = plain_stats(student, **options)
    torch.testing.assert_close(tk.distill_loss(student, teacher, stats=FIELDS, **options)[1], expected)
    (_, stats), grad = tk.fused.distill_loss(student, teacher, stats=FIELDS, inplace=True, **options)
    torch.testing.assert_close(stats, expected)
    assert grad.data_ptr() == student.data_ptr()


def test_in_place_spares_a_teacher_in_the_same_memory(backend):
    logits = normal(5, 33, device=backend.device)
    expected = tk.fused.distill_loss(logits[:-1].clone(), logits[1:].clone())
    torch.testing.assert_close(tk.fused.distill_loss(logits[:-1], logits[1:], inplace=True), expected)


def heads(device, dtype):
    shapes = {"input": (2, 5, 8), "linear_weight": (101, 8), "linear_bias": (101,)}
    student = {name: normal(*shape, dtype=dtype, device=device, seed=len(name)) for name, shape in shapes.items()}
    return student, [
        normal(*shape, dtype=dtype, device=device, seed=3) / 2 for shape in ((2, 5, 12), (101, 12), (101,))
    ]


@pytest.mark.parametrize(
    ("options", "dtype", "is_frozen", "as_logits"),
    [
        ({"divergence": "reverse_kl", "reduction": "none", "memory_budget": 4200}, torch.bfloat16, False, False),
        ({"divergence": "reverse_kl", "memory_budget": 4200}, torch.float16, False, False),
        ({"divergence": "tvd", "reduction": "none", "memory_budget": 4200}, torch.float32, True, False),
        ({"hard_weight": 0.5, "temperature": 0.5, "skip_ignored": True}, torch.float16, False, False),
        ({"divergence": "jsd", "skip_ignored": True, "memory_budget": 4200}, torch.bfloat16, False, True),
    ],
    ids=str,
)
def test_linear_schedules_and_teachers(backend, options, dtype, is_frozen, as_logits):
    (leaves, teacher), target = heads(backend.device, dtype), labels((2, 5), 101, backend.device)
    target[0, 1], frozen = -100, {name: leaves.pop(name) for name in ("linear_weight", "linear_bias") if is_frozen}
    logits = 4 * torch.tanh(torch.nn.functional.linear(*map(doubled, teacher)) * 0.5 / 4)
    own = {name: value for name, value in options.items() if name not in ("memory_budget", "skip_ignored")}

    def unfused(input, linear_weight, linear_bias):
        student = torch.nn.functional.linear(input, linear_weight, linear_bias).flatten(0, 1)
        losses = eager(student, logits.flatten(0, 1).to(input.device), target.flatten().to(input.device), **own)
        return losses.view(2, 5) if losses.ndim else losses

    theirs = step(unfused, leaves, **frozen)
    exact = step(unfused, {x: doubled(y) for x, y in leaves.items()}, **{x: doubled(y) for x, y in frozen.items()})
    leaves["input"][0, 1], teacher[0][0, 1] = math.nan, math.nan
    given = (
        logits.float().to(backend.device)
        if as_logits
        else tk.LinearTeacher(*[x.requires_grad_() for x in teacher], 0.5, 4.0)
    )
    actual = step(tk.linear_distill_loss, leaves, teacher=given, target=target, **frozen, **options)
    assert_rivals(actual, theirs, exact)
    assert error(actual[0], exact[0]) < 1e-6


@each_divergence
def test_equal_heads_give_exactly_zero_and_near_ones_their_small_divergence(backend, divergence):
    student, _ = heads(backend.device, torch.bfloat16)
    module = tk.nn.LinearDistillLoss(
        divergence=divergence, temperature=0.7, logit_scale=0.3, softcap=5.0, stats="entropy"
    )
    loss, stats = module(**student, teacher=tk.LinearTeacher(*student.values(), 0.3, 5.0))
    assert (loss, stats.log_prob, stats.entropy.shape) == (0, None, (2, 5))

    # Rounded to bfloat16, the logits would differ by more than these do.
    nudged = {**student, "linear_bias": student["linear_bias"] * (1 + 2**-7)}
    logits = [torch.nn.functional.linear(*map(doubled, given.values())) for given in (student, nudged)]
    loss = tk.linear_distill_loss(**student, teacher=tk.LinearTeacher(*nudged.values()), divergence=divergence)
    assert math.isclose(loss, eager(*logits, divergence=divergence), rel_tol=1e-3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"teacher": tk.LinearTeacher(torch.zeros(2, 1), torch.zeros(3, 1))}, TypeError, "linear_distill_loss takes"),
        ({"teacher": torch.zeros(2, 4)}, ValueError, r"shape of the student's logits, \[2, 3\]; got \[2, 4\]"),
        ({"hard_weight": 0.5}, ValueError, "hard_weight needs labels"),
        ({"ignore_index": 0}, ValueError, "ignore_index needs labels"),
        ({"divergence": "js"}, ValueError, "divergence must be"),
    ],
)
def test_refusals(options, kind, message):
    with pytest.raises(kind, match=message):
        tk.distill_loss(**{"input": torch.zeros(2, 3), "teacher": torch.zeros(2, 3), **options})


def test_heads_with_other_class_counts_are_refused():
    with pytest.raises(ValueError, match=r"must have the student's 3 classes; got shape \[4, 1\]"):
        tk.linear_distill_loss(
            torch.zeros(2, 5), torch.zeros(3, 5), tk.LinearTeacher(torch.zeros(2, 1), torch.zeros(4, 1))
        )


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("classes", [67, 9001])
def test_each_configuration_for_a_heavy_formula_is_right(kernels, classes, turn):
    op, seen = OPS["distill_loss"], []

    def choose(kernel, problem, gpu):
        space = kernel.tiling.own_space(problem)
        seen.extend(space)
        return space[turn] if space else None

    with choosing(choose):
        assert_step_accurate(kernels, op, kernels.arguments(op.cases["jsd, every option"], shape=(3, classes)))
    assert len(seen) == 2 * 4


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl", "jsd", "tvd"])
def test_a_class_masked_with_the_lowest_float_adds_nothing_even_if_the_temperature_overflows_it(backend, divergence):
    lowest, options = torch.finfo(torch.float32).min, {"divergence": divergence, "temperature": 0.5}
    student, teacher = backend.tensor([[0, lowest, 1]]), backend.tensor([[1, lowest, 0]])
    loss, grad = backend.value_and_grad(tk.distill_loss, student, teacher, **options)
    wanted, grads = exact_divergence(divergence, 2 * student[0, ::2], 2 * teacher[0, ::2])
    assert loss.item() == pytest.approx(wanted, rel=1e-6)
    assert grad[0].tolist() == pytest.approx([2 * grads[0].item(), 0, 2 * grads[1].item()], rel=1e-6)


def test_no_tokens_and_no_classes(backend):
    input, target = backend.tensor([], torch.float32).view(0, 0), backend.tensor([], torch.int64)
    assert tk.token_stats(input, target, stats=["entropy"]).entropy.shape == (0,)
    assert tk.distill_loss(input, input) == tk.multi_margin_loss(input, target, rule="max") == 0
