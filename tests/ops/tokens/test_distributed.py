"""Two real ranks with uneven slices. They run every scenario in one go, since starting them is the slow part."""

import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, doubled, labels, normal
from tests.ops.tokens.oracle import (
    DIFFERENTIABLE,
    FIELDS,
    assert_stats_rival_torch,
    by_torch,
    exact_entropy,
    stats_step,
)
from tests.ranks import on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("token ranks")]

TOKENS, HIDDEN, CLASSES = 6, 8, 101
BACKENDS = ["triton", "reference"]


def scenario(cut=70, each=(), bias=None, **options):
    target = labels((TOKENS, *each), CLASSES)
    target[0], target[1], target[2] = -100, cut - 1, CLASSES - 1
    leaves = {"input": normal(TOKENS, HIDDEN), "linear_weight": normal(CLASSES, HIDDEN, seed=2)}
    leaves["linear_bias"] = normal(CLASSES) if bias is None else bias
    return cut, leaves, {"target": target, "stats": FIELDS, **options}


SCENARIOS = {
    "every option": scenario(logit_scale=0.7, softcap=9.0, temperature=2.0, memory_budget=4 * 72 * 4),
    "log-probabilities": scenario(stats=(), through=DIFFERENTIABLE[:1], temperature=2.0, memory_budget=2000),
    "several labels": scenario(each=(3,), skip_ignored=True),
    "no labels": scenario(target=None, stats=FIELDS[1:], through=DIFFERENTIABLE[1:]),
    "a rank without classes": scenario(cut=CLASSES),
}
SPECIAL = {
    "a rank of only -inf": scenario(bias=torch.zeros(CLASSES).index_fill(0, torch.arange(70, CLASSES), -math.inf)),
    "confident": scenario(bias=torch.full((CLASSES,), 500.0).index_fill(0, torch.tensor(69), 535.0)),
}


def run_all(rank, device):
    def run(function, cut, leaves, options):
        classes = [slice(0, cut), slice(cut, CLASSES)][rank]
        leaves = {name: (x if name == "input" else x[classes]).to(device) for name, x in leaves.items()}
        options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
        return stats_step(function, leaves, class_offset=classes.start, **options)

    found, function = {}, tk.distributed.linear_token_stats
    for backend in BACKENDS:
        with tk.configure(backend=backend, check=False):
            found |= {(backend, name): run(function, *given) for name, given in (SCENARIOS | SPECIAL).items()}
    with tk.configure(check=device.type == "cuda"), pytest.raises((IndexError, RuntimeError)) as stop:
        run(function, *scenario(target=torch.tensor([0, 1, 2, 3, 4, CLASSES])))
    found["bad label"] = str(stop.value)
    with tk.configure(backend="triton", check=False):
        found["compiled"] = run(torch.compile(function, backend="aot_eager", fullgraph=True), *SCENARIOS["no labels"])
    return found


@pytest.fixture(scope="module")
def ranks():
    return on_two_ranks(run_all)


def whole(ranks, key):
    """Both ranks have the same bits of all but their own part of the head's gradients."""
    (*shared, weight, bias), (*same, other_weight, other_bias) = (found[key] for found in ranks)
    torch.testing.assert_close(same, shared, rtol=0, atol=0, equal_nan=True)
    return *shared, torch.cat([weight, other_weight]), torch.cat([bias, other_bias])


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("backend_name", BACKENDS)
def test_ranks_give_what_one_head_would(ranks, backend_name, name):
    _, leaves, options = SCENARIOS[name]
    found = whole(ranks, (backend_name, name))
    if options["stats"]:
        assert_stats_rival_torch(found, leaves, **options)
    else:
        log_prob, *rest = by_torch({name: doubled(x) for name, x in leaves.items()}, **options)
        assert_close(found, [log_prob, *rest[-3:]], ulps=16)


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize("name", ["a rank of only -inf", "confident"])
def test_the_entropy_keeps_its_digits_across_ranks(ranks, backend_name, name):
    _, entropy, *_, grad, _, _ = whole(ranks, (backend_name, name))
    logits = torch.nn.functional.linear(*SPECIAL[name][1].values())
    assert entropy[1:].tolist() == pytest.approx([exact_entropy(row)[0] for row in logits[1:]], rel=2e-4, abs=0)
    assert grad.isfinite().all()


def test_a_label_that_no_rank_owns_stops_every_rank(ranks):
    assert all("one of some rank's classes" in found["bad label"] for found in ranks)


def test_it_compiles_to_one_graph(ranks):
    torch.testing.assert_close(whole(ranks, "compiled"), whole(ranks, ("triton", "no labels")))
