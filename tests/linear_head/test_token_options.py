"""A weight or a temperature for each token, and float32 logits. `test_schedules.py` draws them for every plan too."""

import math

import pytest
import torch

import tkernels as tk
from tests.emulator.adapter import emulating
from tests.linear_head.support import GEMMA, LLAMA, MB, QWEN_8B, counted, cross_entropy, log_probs, sketch, with_entropy
from tests.ops.cross_entropy.oracle import assert_close, doubled, error, labels, normal, step

slow = pytest.mark.slow


def head(device="cpu", dtype=torch.float32, tokens=(2, 5), classes=150):
    weight = normal(classes, 24, dtype=dtype, device=device, seed=2) / 2
    return {"input": normal(*tokens, 24, dtype=dtype, device=device), "linear_weight": weight}


def in_float64(function, leaves, **options):
    return step(
        function, {name: doubled(x) for name, x in leaves.items()}, **{k: doubled(x) for k, x in options.items()}
    )


def weighted(input, linear_weight, target, token_weight, normalizer=None, logit_scale=1.0):
    logits = logit_scale * (input @ linear_weight.T)
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none")
    return (losses * token_weight.flatten()).sum() / (normalizer or (target != -100).sum())


def tempered(input, target, temperature, softcap=None, linear_weight=None, **ours):
    z = input if linear_weight is None else input @ linear_weight.T
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature[..., None]
    log_p = z.log_softmax(-1)
    picked = log_p.gather(-1, target.view(*z.shape[:-1], -1)).sum(-1)
    return picked + (log_p.exp() * log_p).sum(-1) / 2 + z.logsumexp(-1) / 4


def ours_tempered(input, target, linear_weight=None, **options):
    given = (input, target) if linear_weight is None else (input, linear_weight, target)
    function = tk.token_stats if linear_weight is None else tk.linear_token_stats
    stats = function(*given, stats=["entropy", "logsumexp"], **options)
    return stats.log_prob.view(*input.shape[:-1], -1).sum(-1) - stats.entropy / 2 + stats.logsumexp / 4


@pytest.mark.parametrize("normalizer", [None, 7.0])
def test_a_token_weight_leaves_the_divisor_alone_and_may_be_anything_where_ignored(backend, normalizer):
    leaves, target = head(backend.device), labels((2, 5), 150, backend.device)
    target[0, 1] = -100
    weights = normal(2, 5, device=backend.device, seed=3)
    expected = in_float64(weighted, leaves, target=target, token_weight=weights, normalizer=normalizer)
    weights[0, 1] = math.nan
    options = {"target": target, "token_weight": weights, "normalizer": normalizer}
    assert_close(backend.run(step, tk.linear_cross_entropy, leaves, **options), expected, ulps=16)
    assert_close(backend.run(step, tk.nn.LinearCrossEntropyLoss(memory_budget=1), leaves, **options), expected, ulps=16)


@pytest.mark.parametrize("size", [1e-6, 1e3])
def test_in_float16_a_token_weight_of_any_size_keeps_the_gradient(backend, size):
    leaves, target = head(backend.device, torch.float16), labels((2, 5), 150, backend.device)
    options = {"target": target, "token_weight": size * normal(2, 5, device=backend.device, seed=3).exp()}
    actual = step(lambda **given: tk.linear_cross_entropy(**given, memory_budget=1) / size, leaves, **options)
    expected = in_float64(lambda **given: weighted(**given) / size, leaves, **options)
    assert max(map(error, actual, expected)) < 2**-9


def test_a_token_weight_has_a_second_derivative_on_the_reference():
    leaves, target, weights = head(dtype=torch.float64, tokens=(3,), classes=5), labels((3,), 5, "cpu"), normal(3)
    assert torch.autograd.gradgradcheck(
        lambda *layer: tk.linear_cross_entropy(*layer, target, token_weight=weights),
        [x[:, :4].requires_grad_() for x in leaves.values()],
    )


def test_float32_logits_keep_the_gradient_under_a_large_scale(backend):
    leaves = {name: x / x.norm(dim=-1, keepdim=True) for name, x in head(backend.device, torch.bfloat16).items()}
    options = {"target": labels((2, 5), 150, backend.device), "logit_scale": 100.0}
    expected = in_float64(weighted, leaves, token_weight=torch.ones(2, 5), **options)
    wide, narrow = (step(tk.linear_cross_entropy, leaves, logits_dtype=x, **options) for x in (torch.float32, None))
    assert error(wide[1], expected[1]) < min(2**-8, error(narrow[1], expected[1]) / 2)


TEMPERED = [
    ((2, 5), 150, (), None),
    ((2, 5), 7, (), 3.0),
    ((3,), 150, (4,), 3.0),
    pytest.param((2,), 66001, (), None, marks=slow),
]


@pytest.mark.parametrize(("tokens", "classes", "each", "softcap"), TEMPERED, ids=str)
def test_a_temperature_for_each_token(backend, tokens, classes, each, softcap):
    """The tokens lie in memory in the other order."""
    input = normal(*reversed(tokens), classes, device=backend.device).transpose(0, len(tokens) - 1)
    options = {"target": labels((*tokens, *each), classes, backend.device), "softcap": softcap}
    options["temperature"] = normal(*tokens, device=backend.device, seed=4).abs() + 0.3
    actual = backend.run(step, ours_tempered, {"input": input}, **options)
    assert_close(actual, in_float64(tempered, {"input": input}, **options), ulps=16)


@pytest.mark.parametrize("shape", [(), (2, 1), (5,)], ids=str)
def test_a_temperature_broadcasts(backend, shape):
    leaves, target = head(backend.device), labels((2, 5), 150, backend.device)
    temperature = normal(math.prod(shape), device=backend.device, seed=4).abs().view(shape) + 0.3
    actual = backend.run(step, ours_tempered, leaves, target=target, temperature=temperature)
    assert_close(actual, in_float64(tempered, leaves, target=target, temperature=temperature), ulps=16)


@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, math.inf])
def test_a_bad_temperature_stops_the_step_unless_its_token_is_ignored(backend, bad):
    logits, temperature = normal(2, 4, device=backend.device), backend.tensor([2.0, bad])
    found = tk.token_stats(logits, backend.tensor([1, -100]), temperature=temperature).log_prob
    torch.testing.assert_close(found, (logits / 2).log_softmax(-1)[:, 1] * backend.tensor([1, 0]))
    with backend.stops("temperature"):
        tk.token_stats(logits, backend.tensor([1, 1]), temperature=temperature)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (tk.linear_cross_entropy, {"token_weight": torch.ones(5)}, "token_weight must have target's shape"),
        (tk.linear_cross_entropy, {"token_weight": torch.ones(2, 5, requires_grad=True)}, "gets no gradient"),
        (tk.linear_cross_entropy, {"logits_dtype": torch.float16}, "logits_dtype must be"),
        (tk.linear_token_stats, {"temperature": torch.ones(2)}, "temperature must broadcast"),
        (tk.linear_token_stats, {"temperature": torch.ones(5, requires_grad=True)}, "gets no gradient"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(**head(), target=labels((2, 5), 150, "cpu"), **options)


@slow
@pytest.mark.versions
def test_they_compile_to_one_graph(backend):
    def both(input, linear_weight, target, each):
        loss = tk.linear_cross_entropy(input, linear_weight, target, token_weight=each, logits_dtype=torch.float32)
        stats = [ours_tempered(x, target, w, temperature=each) for x, w in ((input, linear_weight), (input, None))]
        return loss + sum(stats).sum()

    leaves = head(backend.device, torch.float16)
    options = {"target": labels((2, 5), 24, backend.device), "each": normal(2, 5, device=backend.device).exp()}
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    assert max(map(error, step(compiled, leaves, **options), step(both, leaves, **options))) < 2**-9


@pytest.mark.compiled
@pytest.mark.versions
def test_their_compiled_code_is_right():
    leaves, target, each = head(), labels((2, 5), 150, "cpu"), normal(2, 5, seed=4).abs() + 0.3
    logits = {"input": leaves["input"] @ leaves["linear_weight"].T}
    several = torch.stack([target, target.flip(0)], -1)

    def log_prob(**given):
        return tk.linear_token_stats(**given, memory_budget=4096).log_prob

    def plain_log_prob(input, linear_weight, target, temperature):
        return (input @ linear_weight.T / temperature[..., None]).log_softmax(-1).gather(-1, target[..., None])[..., 0]

    for ours, plain, given, options in [
        (ours_tempered, tempered, logits, {"target": several, "temperature": each, "softcap": 3.0}),
        (log_prob, plain_log_prob, leaves, {"target": target, "temperature": each}),
    ]:
        with emulating("mixed"):
            actual = step(ours, given, **options)
        assert_close(actual, in_float64(plain, given, **options), ulps=32)


@slow
@pytest.mark.parametrize(
    ("sizes", "tokens", "loss", "option"),
    [
        (LLAMA, 16384, cross_entropy, "token_weight"),
        (LLAMA, 4096, cross_entropy, "logits_dtype"),
        (LLAMA, 16384, cross_entropy, "logits_dtype"),
        (GEMMA, 16384, cross_entropy, "logits_dtype"),
        (QWEN_8B, 8192, log_probs, "temperature"),
        (QWEN_8B, 4096, with_entropy, "temperature"),
    ],
)
def test_each_costs_the_matmuls_and_the_memory_of_the_plain_call(sizes, tokens, loss, option):
    layer = sketch(tokens, sizes[0]), sketch(sizes[1], sizes[0])
    value = torch.float32 if option == "logits_dtype" else sketch(tokens, dtype=torch.float32)
    plain, given = counted(loss, *layer), counted(loss, *layer, **{option: value})
    # Float32 logits need a tile of their own, which leaves a little less room for those that are stored.
    assert given.matmuls <= plain.matmuls + (0.03 if option == "logits_dtype" else 0)
    assert given.over_floor <= max(plain.over_floor, 2**27) + 3 * MB
