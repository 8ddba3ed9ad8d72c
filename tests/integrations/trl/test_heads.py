"""Each replacement against the function of TRL's that it replaces."""

import functools
import importlib
import re
import sys

import pytest
import torch

import tkernels as tk
from tests.integrations.trl.support import spy_on
from tests.support import ROOT
from tkernels.integrations.trl import patch, unpatch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tkernels")]

TOKENS, CLASSES = 6, 37
EVERY_OUTPUT = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
MANUAL = (ROOT / "docs/trl.md").read_text(encoding="utf-8")
ATTRIBUTES = {
    "trl.trainer.utils": "_ChunkedLogProbFunction",
    "trl.trainer.distillation_trainer": "_chunked_divergence_loss",
}


@pytest.fixture(autouse=True)
def _trl():
    pytest.importorskip("trl")


def functions():
    return [getattr(importlib.import_module(module), name, None) for module, name in ATTRIBUTES.items()]


def head(device="cpu", width=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (TOKENS, width), (CLASSES, width), (CLASSES,)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def with_gradients(results, layer):
    """Each differentiable result gets its own upstream gradient for each token."""
    total = sum(
        (each * torch.arange(index, index + each.numel(), device=each.device).cos().view(each.shape)).sum()
        for index, each in enumerate(results)
        if each is not None and each.requires_grad
    )
    return [*results, *torch.autograd.grad(total, [each for each in layer if each.requires_grad])]


def log_probs(layer, outputs=EVERY_OUTPUT, support_ids=None, score_ids=None, softcap=3.0, **padding):
    hidden, *weight_and_bias = layer
    weight, bias = (each[: padding.get("vocab_size")] for each in weight_and_bias)
    targets = torch.arange(TOKENS, device=hidden.device)
    # Some targets are the likeliest class.
    targets[:3] = (hidden.float() @ weight.float().T + bias).argmax(-1)[:3]
    results = functions()[0].apply(
        *layer, targets, 0.7, 16, softcap, 0.5, outputs, support_ids, score_ids, *padding.values()
    )
    return with_gradients(results, layer)


def divergence(layer, teacher, beta=0.3, count=None, mask=(1, 1, 0, 1, 0, 0), **padding):
    results = functions()[1](
        layer[0].view(2, TOKENS // 2, -1),
        teacher[0].view(2, TOKENS // 2, -1),
        layer[1],
        teacher[1],
        torch.tensor(mask, device=layer[0].device).view(2, -1),
        beta,
        num_items_in_batch=count,
        student_lm_head_bias=layer[2],
        teacher_lm_head_bias=teacher[2],
        student_logit_scale=0.5,
        teacher_logit_scale=0.25,
        student_final_logit_softcapping=3.0,
        teacher_final_logit_softcapping=2.0,
        temperature=0.7,
        **padding,
    )
    return with_gradients(results, layer)


def assert_as_stock(op, call, **options):
    expected = call()
    patch(**options)
    with spy_on(op) as spy:
        torch.testing.assert_close(call(), expected)
    spy.assert_called_once()
    assert spy.call_args.kwargs["memory_budget"] == options.get("memory_budget")


@pytest.mark.parametrize("outputs", [("log_probs",), ("log_probs", "is_top1", "mean_logits"), EVERY_OUTPUT])
def test_each_output_and_gradient(outputs, backend):
    assert_as_stock("linear_token_stats", lambda: log_probs(head(backend.device), outputs))


@pytest.mark.versions
def test_score_ids_with_padding_and_repeats(backend):
    ids = torch.tensor([[5, 5, -1], [0, 36, 2], [-1, -1, -1]], device=backend.device).repeat(2, 1)
    assert_as_stock("linear_token_stats", lambda: log_probs(head(backend.device), score_ids=ids, softcap=None))


@pytest.mark.parametrize(("beta", "count"), [(0.0, None), (1.0, 7), (0.3, torch.tensor(2.5))])
def test_each_divergence_and_gradient(beta, count, backend):
    student, teacher = head(backend.device), head(backend.device, 12, seed=1)
    assert_as_stock("linear_distill_loss", lambda: divergence(student, teacher, beta, count))


@pytest.fixture
def trl_with_padded_heads():
    pytest.importorskip("trl", "1.21")


@pytest.mark.parametrize("vocab_size", [CLASSES - 8, CLASSES])
def test_the_rows_that_pad_a_head_are_not_scored(vocab_size, backend, trl_with_padded_heads):
    student, teacher = head(backend.device), head(backend.device, 12, seed=1)
    assert_as_stock("linear_token_stats", lambda: log_probs(student, vocab_size=vocab_size))
    unpatch()
    assert_as_stock("linear_distill_loss", lambda: divergence(student, teacher, vocab_size=vocab_size))


@pytest.mark.versions
def test_a_budget_reaches_both_ops(backend):
    student, teacher = head(backend.device), head(backend.device, seed=1)
    assert_as_stock("linear_token_stats", lambda: log_probs(student), memory_budget=700)
    unpatch()
    assert_as_stock("linear_distill_loss", lambda: divergence(student, teacher), memory_budget=1500)


@pytest.mark.versions
def test_a_batch_without_a_token_that_counts(backend):
    student, teacher = head(backend.device), head(backend.device, seed=1)
    assert_as_stock("linear_distill_loss", lambda: divergence(student, teacher, mask=(0,) * TOKENS))
    # On a GPU, TRL drops the ignored tokens before this call.
    nothing = torch.zeros(0, dtype=torch.long, device=backend.device)
    found, *_ = functions()[0].apply(student[0][:0], *student[1:], nothing, 1.0, 16)
    assert not any(gradient.any() for gradient in torch.autograd.grad(found.sum(), student))


def test_a_second_backward(kernels):
    def twice():
        layer = head(kernels.device)
        loss = functions()[0].apply(*layer, torch.arange(TOKENS, device=kernels.device), 1.0, 16)[0].sum()
        return [torch.autograd.grad(factor * loss, layer, retain_graph=True) for factor in (2, 3)]

    assert_as_stock("linear_token_stats", twice)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_bad_label_stops_the_step(label):
    patch()
    with tk.configure(check=False), pytest.raises(RuntimeError, match=r"^tkernels: .*label"):
        functions()[0].apply(*head(), torch.full((TOKENS,), label), 1.0, 16)


def test_the_example_of_the_manual():
    stock = functions()
    _, code = re.findall(r"```py\n(.*?)```", MANUAL, re.DOTALL)
    exec(code.partition("# Build")[0], {})
    assert functions() != stock
    exec(code, {})
    assert functions() == stock


def partitioned(layer):
    layer[1].ds_id = 0
    return layer


def mixed(layer):
    return [layer[0], *(each.detach().bfloat16().requires_grad_() for each in layer[1:])]


HANDED_BACK = {
    "ZeRO-3": ("ZeRO-3", lambda: log_probs(partitioned(head()))),
    "ZeRO-3 teacher": ("ZeRO-3", lambda: divergence(head(), partitioned(head(seed=1)))),
    "support": ("support_ids", lambda: log_probs(head(), support_ids=torch.arange(CLASSES).repeat(TOKENS, 1))),
    "scores": ("score_ids", lambda: log_probs(head(), score_ids=torch.zeros(TOKENS, 1024, dtype=torch.long))),
    "types": ("mix torch.bfloat16 and torch.float32", lambda: log_probs(mixed(head()))),
    "student's types": ("outside autocast", lambda: divergence(mixed(head()), head(seed=1), count=5)),
}


@pytest.mark.parametrize(("reason", "call"), HANDED_BACK.values(), ids=HANDED_BACK)
def test_a_call_that_the_ops_cannot_take_goes_to_trl_with_one_warning(reason, call):
    expected = call()
    patch()
    with pytest.warns(UserWarning, match=f"leaves the head to TRL.*{reason}"):
        torch.testing.assert_close(call(), expected, rtol=0, atol=0)
    torch.testing.assert_close(call(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "call", [log_probs, functools.partial(divergence, teacher=head(seed=1))], ids=["log_probs", "divergence"]
)
def test_a_call_that_goes_to_trl_keeps_its_padding(call, trl_with_padded_heads):
    expected = call(partitioned(head()), vocab_size=CLASSES - 8)
    patch()
    with pytest.warns(UserWarning, match="leaves the head to TRL"):
        torch.testing.assert_close(call(partitioned(head()), vocab_size=CLASSES - 8), expected, rtol=0, atol=0)


def test_unpatch_restores_what_patch_found_however_often_it_ran():
    stock = functions()
    unpatch()
    patch()
    patch(memory_budget=2**20)
    assert [found is before for found, before in zip(functions(), stock, strict=True)] == [False, False]
    unpatch()
    assert functions() == stock


class OtherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        return hidden


@pytest.mark.parametrize("module", ATTRIBUTES)
@pytest.mark.parametrize("change", ["other parameters", "no attribute", "no module"])
def test_an_unknown_trl_raises_and_nothing_changes(module, change, monkeypatch):
    modules = [importlib.import_module(name) for name in ATTRIBUTES]
    if change == "other parameters":
        other = OtherFunction if module.endswith("utils") else OtherFunction.forward
        monkeypatch.setattr(sys.modules[module], ATTRIBUTES[module], other)
    elif change == "no attribute":
        monkeypatch.delattr(sys.modules[module], ATTRIBUTES[module])
    else:
        monkeypatch.setitem(sys.modules, module, None)
    before = [dict(vars(each)) for each in modules]
    with pytest.raises(RuntimeError, match=rf"cannot patch TRL \d.*{ATTRIBUTES[module]}"):
        patch()
    assert [vars(each) for each in modules] == before


def test_a_bad_budget_raises_and_nothing_changes():
    stock = functions()
    with pytest.raises(ValueError, match="memory_budget"):
        patch(memory_budget=-1)
    assert functions() == stock
