import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, doubled, labels, normal, step
from tests.ops.tokens.oracle import DIVERGENCES, plain_stats
from tkernels.ops.distill.cases import eager

TOKENS, CLASSES, K = 6, 33, 4


def top_k(device):
    """One token has only two classes, and its padding holds NaN."""
    log_probs, indices = (2 * normal(TOKENS, CLASSES, device=device, seed=1)).log_softmax(-1).topk(K)
    indices[2, 2:], log_probs[2, 2:] = -100, math.nan
    return tk.TopKTeacher(indices, log_probs)


def unfused(input, teacher, target=None, hard_weight=0.0, **options):
    """A token at a time, over its own outcomes."""
    losses = []
    for row, indices, log_probs, label in zip(
        input, *teacher, [0] * len(input) if target is None else target, strict=True
    ):
        log_p, known = row.log_softmax(-1), indices != -100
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


def test_unchecked_a_bad_index_or_label_shows_as_nan(backend):
    teacher, target = top_k(backend.device), labels((TOKENS,), CLASSES, backend.device)
    teacher.indices[0, 1], target[3] = CLASSES, -1
    leaves = {"input": normal(TOKENS, CLASSES, device=backend.device)}
    losses, grad = step(tk.distill_loss, leaves, teacher=teacher, target=target, reduction="none")
    assert losses.isnan().nonzero().flatten().tolist() == grad.isnan().all(1).nonzero().flatten().tolist() == [0, 3]


@pytest.mark.slow
@pytest.mark.versions
def test_it_compiles_to_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.distill_loss, backend="aot_eager", fullgraph=True)
    leaves, teacher = {"input": normal(TOKENS, CLASSES, device=backend.device)}, top_k(backend.device)
    with tk.configure(check=True):
        assert_close(step(compiled, leaves, teacher=teacher), exactly(leaves, teacher, None))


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


def test_one_class_that_is_also_the_padding(backend):
    teacher = tk.TopKTeacher(backend.tensor([[0]]), backend.tensor([[0.0]]))
    assert tk.distill_loss(backend.tensor([[3.0]]), teacher, ignore_index=0) == 0


@pytest.mark.slow
def test_the_fused_form_runs_inside_compiled_code(backend):
    teacher = tk.TopKTeacher(backend.tensor([[0, 2]]), backend.tensor([[-1.0, -2.0]]))
    input = backend.tensor([[0.5, 1.0, 2.0]])

    def step(input):
        return tk.fused.distill_loss(2 * input, teacher, stats=["entropy"])

    torch.testing.assert_close(torch.compile(step, backend="aot_eager")(input), step(input))
