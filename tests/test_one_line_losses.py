"""The recipes of docs/migrating.md, against torch's losses or the published formulas."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import ROOT


def expected_losses(x, other, yes, hidden, head, tokens):
    signs = 2 * yes.double() - 1
    listed = torch.where(yes, torch.arange(5), -1).sort(descending=True).values
    similarity = 10 * F.cosine_similarity(x[:, None], other[None], dim=-1)
    same = torch.arange(6)

    def probabilities(hidden, head):
        return (hidden @ head.T).softmax(-1).gather(-1, tokens[..., None])[..., 0]

    policy, reference = probabilities(hidden, head), probabilities(hidden.detach(), 0.9 * head)
    ratios, per_token = policy / reference, policy.prod(1) ** (1 / 7)
    (chosen, rejected), odds = ratios.prod(1).chunk(2), per_token / (1 - per_token)
    kl = ratios.prod(1).log().mean().clamp(min=0).detach()
    values = torch.cat([0.1 * (chosen.log() - kl), 0.1 * (kl - rejected.log())]).sigmoid()
    return {
        "margin_ranking": F.margin_ranking_loss(x, other, signs, margin=0.5),
        "soft_margin": F.soft_margin_loss(x, signs),
        "hinge_embedding": F.hinge_embedding_loss(x, signs),
        "multilabel_margin": F.multilabel_margin_loss(x, listed),
        "clip": (F.cross_entropy(similarity, same) + F.cross_entropy(similarity.T, same)) / 2,
        "siglip": -F.logsigmoid((2 * torch.eye(6) - 1) * (similarity - 10)).sum() / 6,
        "dpo": (1 + (rejected / chosen) ** 0.1).log().mean(),
        "simpo": F.softplus(0.5 - 2 * (per_token[:2] / per_token[2:]).log()).mean(),
        "orpo": (0.1 * (1 + odds[2:] / odds[:2]).log() - per_token[:2].log()).mean(),
        "kto": (1 - values).mean(),
        "grpo": (ratios[2:].clamp(min=0.8) - ratios[:2].clamp(max=1.2)).mean() / 2,
    }


@pytest.mark.parametrize("is_empty", [False, True])
def test_dice_in_float16_with_and_without_foreground(is_empty):
    """The sums are beyond float16's range, and a sure background's probabilities below it."""
    (line,) = re.findall(r"^dice = .*", (ROOT / "docs/migrating.md").read_text("utf-8"), re.MULTILINE)
    yes = (torch.arange(2**18) % 3 == 0) & (not is_empty)
    x = torch.full(yes.shape, -18.0 if is_empty else 1.0, dtype=torch.float16, requires_grad=True)
    exec(line, page := {"x": x, "yes": yes})
    p = x.double().sigmoid()
    expected = 1 - (2 * p[yes].sum() + 1) / (p.sum() + yes.sum() + 1)
    assert page["dice"].item() == pytest.approx(expected.item(), abs=1e-6)
    torch.testing.assert_close(*[torch.autograd.grad(2**12 * loss, x) for loss in (page["dice"], expected)])


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("in_float64")
def test_each_recipe_gives_its_loss_and_gradient(interpreted):
    *_, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text("utf-8"), re.DOTALL)
    torch.manual_seed(0)
    exec(code, page := {})
    expected = expected_losses(*[page[name] for name in ("x", "other", "yes", "hidden", "head", "tokens")])

    def step(loss):
        return loss, *torch.autograd.grad(loss, [page["x"], page["hidden"]], retain_graph=True, materialize_grads=True)

    actual = {name: step(page[name]) for name in expected}
    torch.testing.assert_close(actual, {name: step(loss) for name, loss in expected.items()}, rtol=1e-9, atol=1e-12)


def expected_of_heads(hidden, head, labels, count, queries, items, clicked, log_scale, log_q, **_):
    logits = hidden @ head.T
    losses = F.cross_entropy(logits.mT, labels, reduction="none")
    z_loss = 1e-4 * logits.logsumexp(-1)[labels >= 0].square().mean()

    def ahead(logits, by):
        return F.cross_entropy(logits[:, :-by].mT, labels[:, by:], reduction="sum") / count

    return {
        "loss": losses.sum() / count + z_loss,
        "z_loss": z_loss.detach(),
        "predicted_tokens": logits.argmax(-1).masked_fill(labels < 0, -1),
        "token_accuracy": (logits.argmax(-1) == labels)[labels >= 0].double().mean(),
        "token_scaling": ((-losses).exp().detach() * losses).sum() / count,
        "next_token": ahead(30 * (0.5 * logits / 30).tanh(), 1),
        "sliced": losses.sum() / count,
        "masked": losses.sum() / count,
        "learned_scale": F.cross_entropy(log_scale.exp() * (queries @ items.T), clicked),
        "corrected": F.cross_entropy(20 * (queries @ items.T) - log_q, clicked),
        "multi_token": ahead(logits, 1) + 0.3 * ahead(hidden.flip(-1) @ head.T, 2),
    }


@pytest.mark.usefixtures("in_float64")
def test_each_recipe_for_a_head_gives_its_value_and_gradients():
    *blocks, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text("utf-8"), re.DOTALL)
    torch.manual_seed(0)
    # Random labels would give an accuracy of 0.
    likeliest = "labels = (hidden @ head.T).argmax(-1).where(torch.rand(4, 7) < 0.5, 3)"
    exec("\n".join(blocks).replace("labels = torch.randint(50, (4, 7))", likeliest), page := {})
    expected = expected_of_heads(**page)
    assert 0 < expected["token_accuracy"] < 1

    def step(value):
        leaves = [page[name] for name in ("hidden", "head", "log_scale")]
        if not value.requires_grad:
            return value
        return value, *torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)

    actual = {name: step(page[name]) for name in expected}
    torch.testing.assert_close(actual, {name: step(value) for name, value in expected.items()}, rtol=1e-9, atol=1e-12)
