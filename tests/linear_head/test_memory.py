"""The peak over the gradients, and the products. Both are counted on meta tensors, which allocate as a GPU's do."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tkernels as tk
from tests.linear_head.support import (
    BFLOAT16,
    GEMMA,
    GPT2,
    LLAMA,
    MB,
    QWEN_06B,
    QWEN_8B,
    QWEN_SMALL,
    autocast,
    counted,
    cross_entropy,
    distilled,
    log_probs,
    sketch,
    with_entropy,
)
from tests.ops.cross_entropy.oracle import unfused_linear
from tests.support import tier
from tkernels.offline.meter import Meter
from tkernels.templates.linear_head import held
from tkernels.templates.linear_head.plan import DEFAULT_BUDGET, RECOMPUTE, rounds
from tkernels.templates.linear_head.template import planning

TRAINED, FROZEN, FLOAT32 = ("input", "weight"), ("input",), torch.float32
BUDGETS = [
    (LLAMA, 2048, cross_entropy, TRAINED, BFLOAT16, 84, 3),
    (LLAMA, 4096, cross_entropy, TRAINED, BFLOAT16, 118, 3),
    (LLAMA, 8192, cross_entropy, TRAINED, BFLOAT16, 134, 3.49),
    (LLAMA, 16384, cross_entropy, TRAINED, BFLOAT16, 135, 3.51),
    (LLAMA, 65536, cross_entropy, TRAINED, BFLOAT16, 136, 3.51),
    (LLAMA, 2048, cross_entropy, FROZEN, BFLOAT16, 134, 2),
    (LLAMA, 4096, cross_entropy, FROZEN, BFLOAT16, 134, 2),
    (LLAMA, 16384, cross_entropy, FROZEN, BFLOAT16, 135, 2),
    (LLAMA, 65536, cross_entropy, FROZEN, BFLOAT16, 136, 2),
    (GEMMA, 16384, cross_entropy, TRAINED, BFLOAT16, 135, 3.58),
    (QWEN_SMALL, 16384, cross_entropy, TRAINED, BFLOAT16, 135, 3.53),
    (GPT2, 16384, cross_entropy, TRAINED, BFLOAT16, 135, 3.19),
    (LLAMA, 16384, cross_entropy, TRAINED, FLOAT32, 135, 3.51),
    (QWEN_8B, 8192, log_probs, TRAINED, FLOAT32, 134, 3.49),
    (QWEN_8B, 8192, log_probs, FROZEN, FLOAT32, 134, 2),
    (QWEN_8B, 16384, log_probs, TRAINED, BFLOAT16, 121, 3.78),
    (QWEN_8B, 8192, with_entropy, FROZEN, BFLOAT16, 134, 3),
    (QWEN_8B, 8192, with_entropy, TRAINED, BFLOAT16, 248, 4),
    (QWEN_06B, 16384, distilled(2048, 16384, QWEN_06B[1]), TRAINED, BFLOAT16, 155, 8),
]


def layer(head, tokens, dtype=BFLOAT16):
    return sketch(tokens, head[0]), sketch(head[1], head[0], dtype=dtype)


@pytest.mark.parametrize("row", [pytest.param(x, marks=tier(quick=x not in (4, 12, 15, 17, 18))) for x in range(19)])
def test_the_default_budget(row):
    head, tokens, loss, trained, dtype, megabytes, matmuls = BUDGETS[row]
    with autocast():
        count = counted(loss, *layer(head, tokens, dtype), trained)
    assert count.over_floor <= (megabytes + 3) * MB
    assert count.matmuls <= matmuls + 0.02
    assert count.matmuls == pytest.approx(count.plans[0][1].matmuls)


@pytest.mark.parametrize(
    ("head", "tokens", "loss", "trained", "options", "megabytes", "matmuls"),
    [
        (LLAMA, 16384, cross_entropy, TRAINED, {}, 1613, 3),
        (GEMMA, 16384, cross_entropy, TRAINED, {}, 1683, 3.01),
        (LLAMA, 8192, cross_entropy, TRAINED, {"reduction": "none"}, 2169, 3),
        (LLAMA, 16384, cross_entropy, TRAINED, {"label_smoothing": 0.1, "softcap": 30.0}, 2236, 3),
        (QWEN_8B, 8192, with_entropy, TRAINED, {}, 2557, 3),
        (QWEN_8B, 2048, with_entropy, FROZEN, {}, 623, 2),
        (QWEN_06B, 16384, distilled(2048, 16384, QWEN_06B[1]), TRAINED, {"divergence": "jsd"}, 1869, 5),
    ],
)
def test_a_larger_budget_buys_the_products_back(head, tokens, loss, trained, options, megabytes, matmuls):
    count = counted(loss, *layer(head, tokens), trained, memory_budget=megabytes * MB, **options)
    assert (count.matmuls <= matmuls, count.over_floor <= (megabytes + 3) * MB) == (True, True)


# In this step, a logit takes so many bytes that the narrowest tile bounds the rows.
COSTLY_LOGITS = 322
SEEDS = [pytest.param(x, marks=tier(quick=x < 20, ci=x < 60 or x == COSTLY_LOGITS)) for x in range(600)]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_step_holds_its_gradients_and_its_budget(seed):
    """Sizes and budgets are smaller than real ones, so that a step takes few launches."""
    draw = random.Random(seed)
    tokens, hidden = 2 * draw.randint(100, 1200), draw.choice([64, 200, 256, 512])
    classes, budget = draw.randint(1000, 24000), draw.choice([6, 8, 16, 64]) * 2**20
    matmul_dtype, weight_type = draw.choice(
        [(BFLOAT16, BFLOAT16), (torch.float16,) * 2, (BFLOAT16, FLOAT32), (FLOAT32,) * 2]
    )
    input = sketch(2, tokens // 2 + 1, hidden, dtype=draw.choice([matmul_dtype, weight_type]))[:, 1:]
    input = draw.choice([input, input.contiguous(), input.transpose(0, 1).contiguous().transpose(0, 1)])
    weight = sketch(classes, hidden, dtype=weight_type)
    weight = weight.T.contiguous().T if draw.random() < 0.1 else weight
    bias = sketch(classes, dtype=weight_type) if draw.random() < 0.3 else None
    teacher = tk.LinearTeacher(sketch(2, tokens // 2, 128, dtype=matmul_dtype), sketch(classes, 128, dtype=weight_type))
    loss, choices = draw.choice(
        [
            *[(cross_entropy, {"reduction": "none", "label_smoothing": 0.1, "z_loss": 0.1, "softcap": 9.0})] * 2,
            (log_probs, {"stats": ["entropy", "argmax"], "logits_dtype": FLOAT32}),
            (with_entropy, {"logits_dtype": FLOAT32}),
            (lambda x, w, y, **rest: tk.linear_distill_loss(x, w, teacher, y, **rest), {"divergence": "jsd"}),
        ]
    )
    options = {name: value for name, value in choices.items() if draw.random() < 0.4}
    trained = draw.choice([(), FROZEN, TRAINED, (*TRAINED, *["bias"] * (bias is not None))])
    with autocast(matmul_dtype if matmul_dtype != FLOAT32 else None):
        count = counted(loss, input, weight, trained, bias, memory_budget=budget, **options)
    ((work, plan),) = count.plans
    sums_all_tokens = plan.schedule == RECOMPUTE and len(rounds(work, plan.backward)) > 1
    few_numbers = 128 * tokens + 8 * classes * (bias is not None) + 256 * hidden
    assert count.over_floor <= budget + few_numbers + 4 * tokens * hidden * sums_all_tokens, plan
    # A bias's gradient is one more column of a product.
    assert count.matmuls == pytest.approx(plan.matmuls + ("bias" in trained) / hidden)


@pytest.mark.parametrize("trained", [(), pytest.param(TRAINED, marks=pytest.mark.slow)])
def test_millions_of_classes(trained):
    count = counted(cross_entropy, sketch(2048, 128), sketch(4 * 10**6, 128), trained)
    assert count.over_floor <= DEFAULT_BUDGET + MB


def test_four_calls_on_one_head_hold_one_gradient_of_it_until_the_backward():
    (input, weight), target, live = layer(GEMMA, 1024), sketch(1024).long(), []
    with tk.configure(backend="triton", check=False), Meter() as meter:
        losses = [cross_entropy(input, weight.requires_grad_(), target) for _ in range(4)]
        assert meter.peak_bytes <= weight.nbytes + DEFAULT_BUDGET + MB
        for loss in losses:
            loss.grad_fn.register_hook(lambda *_: live.append(meter.live_bytes // weight.nbytes))
        sum(losses).backward()
    # Autograd keeps the sum so far beside each call's new one.
    assert live == [1, 2, 2, 2]


def test_checkpointing_drops_what_the_forward_holds():
    input, weight = layer(GPT2, 2048)
    with tk.configure(backend="triton", check=False), Meter() as meter:
        loss = checkpoint(cross_entropy, input, weight.requires_grad_(), sketch(2048).long(), use_reentrant=False)
        waiting = meter.live_bytes
    assert (loss.requires_grad, waiting < MB, meter.peak_bytes > weight.nbytes) == (True, True, True)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_step_hands_out_the_forwards_own_buffers(compiler, monkeypatch):
    """So a graph makes no copy of them, and its backward does not run the forward again."""
    leave, addresses = held.leave, []

    def noting(ticket, left, holds):
        addresses.extend(grad.data_ptr() for grad in left.grads[:2])
        leave(ticket, left, holds)

    monkeypatch.setattr(held, "leave", noting)
    torch.compiler.reset()
    input, weight = (torch.randn(rows, 64, requires_grad=True) for rows in (16, 200))
    compiled = torch.compile(cross_entropy, backend=compiler, fullgraph=True)
    with planning() as plans:
        (2 * compiled(input, weight, torch.arange(16), memory_budget=8000)).backward()
    assert (addresses, plans[0][1].schedule) == ([input.grad.data_ptr(), weight.grad.data_ptr()], "grad_in_forward")
    expected = torch.autograd.grad(
        2 * unfused_linear(input, weight, torch.arange(16), reduction="sum"), (input, weight)
    )
    torch.testing.assert_close((input.grad, weight.grad), expected, rtol=1e-4, atol=1e-4)
