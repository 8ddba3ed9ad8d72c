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
        "low_memory_head": -policy.log().mean(),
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
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text("utf-8"), re.DOTALL)
    torch.manual_seed(0)
    exec(code, page := {})
    expected = expected_losses(*[page[name] for name in ("x", "other", "yes", "hidden", "head", "tokens")])

    def step(loss):
        return loss, *torch.autograd.grad(loss, [page["x"], page["hidden"]], retain_graph=True, materialize_grads=True)

    actual = {name: step(page[name]) for name in expected}
    torch.testing.assert_close(actual, {name: step(loss) for name, loss in expected.items()}, rtol=1e-9, atol=1e-12)
