import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, assert_rivals, doubled, error, labels, normal, step
from tests.ops.cross_entropy.test_cost import sketch
from tests.ops.tokens.oracle import DIVERGENCES, exact_divergence, plain_stats
from tkernels.catalog.distill import eager
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch

TOKENS, CLASSES, K = 6, 33, 4


def top_k(device):
    """One token has only two classes, and its padding holds NaN."""
    log_probs, indices = (2 * normal(TOKENS, CLASSES, device=device, seed=1)).log_softmax(-1).topk(K)
    indices[2, 2:], log_probs[2, 2:] = -3, math.nan
    return tk.TopKTeacher(indices, log_probs)


def unfused(input, teacher, target=None, hard_weight=0.0, **options):
    """A token at a time, over its own outcomes."""
    losses = []
    for row, indices, log_probs, label in zip(
        input, *teacher, [0] * len(input) if target is None else target, strict=True
    ):
        log_p, known = row.log_softmax(-1), indices >= 0
        outcomes = [
            torch.cat([x, (1 - x.exp().sum()).log()[None]])[None] for x in (log_p[indices[known]], log_probs[known])
        ]
        losses += (
            [] if label == -100 else [(1 - hard_weight) * eager(*outcomes, **options) - hard_weight * log_p[label]]
        )
    return torch.stack(losses).mean()


def exactly(leaves, teacher, target, function=unfused, **options):
    teacher, leaves = [doubled(x) for x in teacher], {name: doubled(x) for name, x in leaves.items()}
    return step(function, leaves, teacher=teacher, target=doubled(target), **options)


@pytest.mark.parametrize(("divergence", "hard_weight"), [*zip(DIVERGENCES, (0.0, 0.25, 0.0, 0.5), strict=True)])
def test_the_k_classes_and_any_other(backend, divergence, hard_weight):
    leaves, teacher = {"input": normal(TOKENS, CLASSES, device=backend.device)}, top_k(backend.device)
    target = (
        None
        if divergence == "kl"
        else labels((TOKENS,), CLASSES, backend.device).index_fill(0, backend.tensor([1]), -100)
    )
    options = {"divergence": divergence, "hard_weight": hard_weight}
    expected = exactly(leaves, teacher, target, **options)
    assert_close(backend.run(step, tk.distill_loss, leaves, teacher=teacher, target=target, **options), expected)
    assert_close(tk.fused.distill_loss(leaves["input"], teacher, target, **options), expected)


def test_from_hidden_states_with_stats(backend):
    leaves = {
        "input": normal(TOKENS, 8, device=backend.device),
        "linear_weight": normal(CLASSES, 8, device=backend.device) / 3,
    }
    teacher, target = top_k(backend.device), labels((TOKENS,), CLASSES, backend.device)
    options = {"hard_weight": 0.25, "memory_budget": 4 * 40 * 4}
    expected = exactly(
        leaves,
        teacher,
        target,
        lambda input, linear_weight, **x: unfused(input @ linear_weight.T, **x),
        hard_weight=0.25,
    )
    assert_close(backend.run(step, tk.linear_distill_loss, leaves, teacher=teacher, target=target, **options), expected)
    _, stats = tk.linear_distill_loss(**leaves, teacher=teacher, target=target, stats=["entropy"])
    torch.testing.assert_close(stats[:2], plain_stats(leaves["input"] @ leaves["linear_weight"].T, target)[:2])


def test_a_student_gains_nothing_by_leaving_the_k_classes(backend):
    teacher = tk.TopKTeacher(backend.tensor([[0, 1]] * 2), backend.tensor([[0.5, 0.5]] * 2).log())
    students = backend.tensor([[0.0, 0.0, -40.0], [0.0, 0.0, 3.0]])
    faithful, fleeing = tk.distill_loss(students, teacher, divergence="reverse_kl", reduction="none").tolist()
    assert 0 <= faithful < 1e-6 < 10 < fleeing < math.inf


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl", "jsd"])
def test_a_sure_student_keeps_its_share_of_the_other_classes(backend, divergence):
    """Outside the K, student and teacher are both uniform, so the K + 1 outcomes lose nothing."""
    teacher, students = torch.tensor([0.5] + 7 * [0.5 / 7]).log(), torch.full((4, 8), 1000.0)
    students[:, 0] += torch.tensor([5.0, 17.0, 30.0, 150.0 if divergence == "kl" else 40.0])
    top = tk.TopKTeacher(backend.tensor([[0]] * 4), teacher[:1].expand(4, 1).to(backend.device))
    options = {"teacher": top, "divergence": divergence, "reduction": "none"}
    losses, grad = backend.run(step, tk.distill_loss, {"input": students.to(backend.device)}, **options)
    for student, loss, grads in zip(students, losses, grad, strict=True):
        value, wanted = exact_divergence(divergence, student, teacher)
        assert (loss.item(), error(grads[1:], wanted[1:]) < 1e-5) == (pytest.approx(value, rel=1e-6), True)
        assert grads[0].item() == pytest.approx(wanted[0].item(), abs=1e-6)


@pytest.mark.parametrize("divergence", ["kl", "reverse_kl"])
def test_a_student_without_other_classes(backend, divergence):
    student, teacher = normal(3, 5), normal(3, 3, seed=1).log_softmax(-1).bfloat16()
    student[:, 3:] = torch.tensor([-math.inf, torch.finfo(torch.float32).min, -1e4])[:, None]
    top = tk.TopKTeacher(backend.tensor([[0, 1, 2]] * 3), teacher.to(backend.device))
    options = {"divergence": divergence, "hard_weight": 0.5, "target": backend.tensor([0, 1, 2])}
    loss, grad = step(eager, {"input": student[:, :3].double().to(backend.device)}, teacher=top[1], **options)
    for classes in (3, 5):
        found = step(tk.distill_loss, {"input": student[:, :classes].to(backend.device)}, teacher=top, **options)
        assert_close(found, (doubled(loss), torch.nn.functional.pad(doubled(grad), (0, classes - 3))))


def test_classes_in_every_tile_and_slice_under_a_cap(backend, monkeypatch):
    classes = 4200
    shapes = {"input": (2, 8), "linear_weight": (classes, 8)}
    leaves = {name: normal(*shape, device=backend.device, seed=len(name)) for name, shape in shapes.items()}
    indices = backend.tensor([[4199, 0, 2047, -1, 2048, 2049], [7, 4096, 6, 2111, 2112, 3000]])
    teacher, target = tk.TopKTeacher(indices, -2 - normal(2, 6, device=backend.device).abs()), backend.tensor([5, 6])

    def logits(input, linear_weight):
        return input @ linear_weight.T

    def capped(input, linear_weight, **others):
        return unfused(3 * torch.tanh(-0.5 * logits(input, linear_weight) / 3), **others)

    def whole(input, linear_weight, **others):
        return tk.distill_loss(logits(input, linear_weight), **others)

    theirs = step(capped, leaves, teacher=teacher, target=target, hard_weight=0.25)
    exact = exactly(leaves, teacher, target, capped, hard_weight=0.25)
    options = {"teacher": teacher, "target": target, "hard_weight": 0.25, "logit_scale": -0.5, "softcap": 3.0}
    assert_rivals(backend.run(step, whole, leaves, **options), theirs, exact)
    if backend.name != "reference":
        assert_rivals(backend.run(step, tk.linear_distill_loss, leaves, memory_budget=2**15, **options), theirs, exact)


@pytest.mark.parametrize("check", [False, True])
def test_an_ignored_token_may_hold_anything_and_ignore_index_is_no_padding(backend, check):
    teacher, target = top_k(backend.device), backend.tensor([0, 0, 0, 4, 9, 1])
    leaves = {"input": normal(TOKENS, CLASSES, device=backend.device)}
    teacher.indices[3] = backend.tensor([3, 0, 1, 2])
    expected = exactly(leaves, teacher, target.masked_fill(target == 0, -100))
    teacher.indices[0], teacher.indices[1], teacher.log_probs[:2], leaves["input"][2] = 0, CLASSES, 0, math.nan
    with tk.configure(check=check):
        assert_close(step(tk.distill_loss, leaves, teacher=teacher, target=target, ignore_index=0), expected)


@pytest.mark.parametrize("mistake", ["logits", "probabilities", "a class twice", "a class", "a label"])
def test_unchecked_a_bad_teacher_or_label_stops_the_step(backend, mistake):
    (indices, log_probs), target = top_k(backend.device), labels((TOKENS,), CLASSES, backend.device)
    log_probs = {"logits": log_probs + 3, "probabilities": log_probs.exp()}.get(mistake, log_probs)
    indices[0, 1] = {"a class twice": indices[0, 3], "a class": CLASSES}.get(mistake, indices[0, 1])
    target[3] = -1 if mistake == "a label" else target[3]
    with backend.stops():
        tk.distill_loss(normal(TOKENS, CLASSES), tk.TopKTeacher(indices, log_probs), target)


def test_the_logits_are_read_once_each_way(interpreted):
    input, teacher = normal(2, 32001, dtype=torch.bfloat16), [x[:2] for x in top_k("cpu")]
    interpreted.run(step, tk.distill_loss, {"input": input}, teacher=tk.TopKTeacher(*teacher))
    assert (6 * input.numel() < interpreted.meter.bytes <= 6.2 * input.numel(), interpreted.meter.syncs) == (True, 0)


@pytest.mark.slow
@pytest.mark.versions
def test_the_remainders_kernels_compile_with_wide_loads(interpreted):
    (input, _), (log_probs, _) = sketch(4096, 151936), sketch(4096, 64)
    with recording() as found:
        step(tk.distill_loss, {"input": input}, teacher=tk.TopKTeacher(log_probs.long(), log_probs))
    own = {x.kernel.name: x for x in found if x.kernel.function.fn.__module__.endswith("remainder_kernels")}
    binaries = {name: compile_launch(launch, "sm_90") for name, launch in own.items()}
    assert [binary.spill_bytes for binary in binaries.values()] == [0] * 3
    assert binaries["remainder_pass"].loads[128] > 0


@pytest.mark.slow
@pytest.mark.versions
def test_it_compiles_to_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.distill_loss, backend="aot_eager", fullgraph=True)
    leaves, teacher = {"input": normal(TOKENS, CLASSES, device=backend.device)}, top_k(backend.device)
    with tk.configure(check=True):
        assert_close(step(compiled, leaves, teacher=teacher), exactly(leaves, teacher, None))
        # From its second value, the weight is a tensor.
        for weight in (0.25, 0.5, 1.0):
            given = {"teacher": teacher, "target": backend.tensor([3, -100, 1, 0, 7, 7]), "hard_weight": weight}
            assert_close(step(compiled, leaves, **given), exactly(leaves, **given))


@pytest.mark.parametrize(
    ("indices", "log_probs", "options", "message"),
    [
        ([[1, 0, 1]], [[-2.0] * 3], {}, r"teacher.indices\[0, 2\] is 1, but a token's classes must be distinct"),
        ([[0, 5]], [[-2.0] * 2], {}, r"teacher.indices\[0, 1\] is 5"),
        ([[0, 1]], [[3.0, 2.0]], {}, "log-probabilities over the whole vocabulary, not logits"),
        ([[0, 1]], [[-2.0]], {}, "teacher.log_probs must have the shape of its indices"),
        ([[0, 1]], [[-2.0] * 2], {"temperature": 2.0}, "temperature must be 1 with a TopKTeacher"),
    ],
)
def test_refusals(indices, log_probs, options, message):
    with pytest.raises((ValueError, IndexError), match=message):
        tk.distill_loss(torch.zeros(1, 5), tk.TopKTeacher(torch.tensor(indices), torch.tensor(log_probs)), **options)


def test_an_infinite_divergence_of_no_weight_leaves_the_hard_labels_gradient(backend):
    teacher = tk.TopKTeacher(backend.tensor([[0, 1]]), backend.tensor([[0, -math.inf]]))
    options = {"target": backend.tensor([2]), "divergence": "reverse_kl", "hard_weight": 1.0}
    loss, grad = backend.value_and_grad(tk.distill_loss, backend.tensor([[0.0] * 3]), teacher, **options)
    assert [loss.item(), *grad[0].tolist()] == pytest.approx([math.log(3), 1 / 3, 1 / 3, -2 / 3], rel=1e-6)


def test_a_token_of_only_padding_costs_nothing_and_has_its_stats(backend):
    teacher, input = tk.TopKTeacher(backend.tensor([[-1]]), backend.tensor([[0.0]])), backend.tensor([[3.0, 3.0]])
    loss, stats = tk.distill_loss(input, teacher, stats=["entropy"])
    assert (loss.item(), stats.entropy.item()) == (0, pytest.approx(math.log(2)))


@pytest.mark.slow
def test_the_fused_form_runs_inside_compiled_code(backend):
    teacher = tk.TopKTeacher(backend.tensor([[0, 2]]), backend.tensor([[-1.0, -2.0]]))
    input = backend.tensor([[0.5, 1.0, 2.0]])

    def step(input):
        return tk.fused.distill_loss(2 * input, teacher, stats=["entropy"])

    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(input), step(input))
