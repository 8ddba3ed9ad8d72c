"""`output.token_stats`, against the stock model's logits."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import tkernels as tk
from tests.integrations.transformers.support import (
    assert_same_tensors,
    batch,
    gradients,
    own_loss,
    stock_stats,
    tiny,
    with_patched_copy,
)
from tests.integrations.transformers.test_zero import partition
from tkernels.offline.meter import Meter

EVERY = ["log_prob", "entropy", "argmax"]

pytestmark = pytest.mark.filterwarnings("error:tkernels")


def assert_same_own_loss(stock, patched, arguments, shifts=True, share_of_loss=0.5, label_smoothing=0.0):
    labels = arguments.get("shift_labels", arguments["labels"])
    torch.manual_seed(0)
    output = patched(**arguments)
    torch.manual_seed(0)
    logits = stock(**{name: value for name, value in arguments.items() if name != "skip_logits"}).logits
    if logits.ndim == 2:
        logits = logits.new_zeros((*labels.shape, logits.shape[-1])).masked_scatter(labels[..., None] != -100, logits)
    expected = stock_stats(logits, labels, shifts)
    names = [name for name, value in output.token_stats._asdict().items() if value is not None]
    expected = tk.TokenStats(**{name: getattr(expected, name) for name in names})
    torch.testing.assert_close(output.token_stats, expected)

    rows, target = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
    loss = F.cross_entropy(rows.mT, target, label_smoothing=label_smoothing)
    torch.testing.assert_close(output.loss, loss)
    (own_loss(expected) + share_of_loss * loss).backward()
    (own_loss(output.token_stats) + (share_of_loss * output.loss if share_of_loss else 0)).backward()
    assert_same_tensors(gradients(patched), gradients(stock))
    return output


@pytest.mark.parametrize(
    ("stats", "label_smoothing"), [(EVERY, 0.0), (EVERY, 0.1), (["entropy"], 0.0), (["argmax", "logsumexp"], 0.1)]
)
def test_values_and_gradients_beside_the_loss(stats, label_smoothing, backend):
    models = with_patched_copy(tiny("gemma2").to(backend.device), stats=stats, label_smoothing=label_smoothing)
    output = assert_same_own_loss(*models, batch(backend.device), label_smoothing=label_smoothing)
    assert output.logits is None
    assert [name for name, value in output.token_stats._asdict().items() if value is not None] == [
        name for name in tk.TokenStats._fields if name in stats
    ]


@pytest.mark.parametrize("name", ["bart", "sparse modernbert"])
@pytest.mark.parametrize("skip_logits", [True, False])
def test_labels_that_are_not_shifted_with_and_without_real_logits(name, skip_logits):
    models = with_patched_copy(tiny(name), stats=EVERY, skip_ignored=True)
    output = assert_same_own_loss(*models, batch() | {"skip_logits": skip_logits}, shifts=False)
    assert (output.logits is None) == skip_logits


@pytest.mark.versions
def test_a_call_that_asks_for_logits_has_them_too():
    output = assert_same_own_loss(*with_patched_copy(tiny("gemma2"), stats=EVERY), batch() | {"skip_logits": False})
    assert output.logits is not None


def test_they_follow_shift_labels():
    arguments = batch() | {"shift_labels": batch(seed=1)["labels"]}
    assert_same_own_loss(*with_patched_copy(tiny(), stats=EVERY), arguments, shifts=False)


@pytest.mark.parametrize("stats", [["log_prob"], ["entropy"]])
def test_zero_3_gathers_the_weight_for_a_statistic_alone(stats):
    stock, patched = with_patched_copy(tiny("phi"), stats=stats)
    partition(patched.lm_head)
    assert_same_own_loss(stock, patched, batch(), share_of_loss=0)


def test_a_statistic_that_is_found_again_runs_under_the_forwards_autocast():
    found = []
    for stats in (["entropy"], ["log_prob", "entropy"]):
        _, patched = with_patched_copy(tiny(), stats=stats)
        patched.lm_head.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        with torch.autocast("cpu", torch.bfloat16):
            entropy = patched(**batch()).token_stats.entropy
        entropy.sum().backward()
        found.append(gradients(patched))
    assert_same_tensors(*found)


def test_a_batch_without_labelled_tokens_gives_0():
    _, patched = with_patched_copy(tiny(), stats=EVERY)
    output = patched(batch()["input_ids"], labels=torch.full((2, 7), -100))
    output.loss.backward()
    assert output.loss == 0
    assert not any(value.any() for value in gradients(patched).values())


TOKENS, WIDTH, CLASSES, BUDGET = 1024, 128, 4096, 2**20


def cost_of(loss_of, **options):
    """The matmul FLOPs and the peak of a step whose logits do not fit the budget, counted on meta tensors."""
    with torch.device("meta"):
        model = tiny(num_hidden_layers=0, hidden_size=WIDTH, vocab_size=CLASSES)
        tokens = torch.ones(1, TOKENS, dtype=torch.long)
    tk.patch(model, memory_budget=BUDGET, **options)
    # With a mask of four axes, and no rotary angles, the model multiplies only in its head.
    model.model.rotary_emb.forward = lambda *args, **kwargs: None
    with Meter() as meter:
        loss_of(model(tokens, tokens.view(1, 1, 1, -1), labels=tokens)).backward()
    return meter.matmul_flops, meter.peak_bytes


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_statistics_for_a_log_add_no_matmul(label_smoothing, interpreted):
    plain, logged = (
        cost_of(lambda output: output.loss, label_smoothing=label_smoothing, stats=stats)[0]
        for stats in ((), ("argmax", "entropy"))
    )
    assert logged == plain > 0


def test_a_loss_of_log_probs_costs_what_the_op_does(interpreted):
    hidden, weight = (torch.ones(rows, WIDTH, device="meta", requires_grad=True) for rows in (TOKENS, CLASSES))
    with Meter() as meter:
        target = hidden.new_ones(TOKENS, dtype=torch.long)
        tk.linear_token_stats(hidden, weight, target, memory_budget=BUDGET).log_prob.sum().backward()
    assert cost_of(lambda output: output.token_stats.log_prob.sum(), stats=EVERY)[0] == meter.matmul_flops > 0


@pytest.mark.parametrize("stats", [EVERY, ["entropy"]])
def test_a_loss_of_ones_own_builds_no_logits(stats, interpreted):
    assert cost_of(lambda output: own_loss(output.token_stats), stats=stats)[1] < 4 * TOKENS * CLASSES / 2


@torch.no_grad()
def test_the_output_keeps_its_class_and_can_be_rebuilt():
    stock, patched = with_patched_copy(tiny(), stats=EVERY)
    output = patched(**batch())
    assert isinstance(output, type(stock(**batch())))
    for rebuilt in (pickle.loads(pickle.dumps(output)), type(output)(**output), type(output)(dict(output.items()))):
        torch.testing.assert_close(rebuilt.token_stats, output.token_stats)
    torch.testing.assert_close(patched(**batch(), return_dict=False)[-1], output.token_stats)
    assert not hasattr(patched(batch()["input_ids"]), "token_stats")


@pytest.mark.slow
@pytest.mark.parametrize("label_smoothing", [0.0, pytest.param(0.1, marks=pytest.mark.exhaustive)])
def test_one_compiled_graph(label_smoothing):
    torch.compiler.reset()
    stock, patched = with_patched_copy(tiny(num_hidden_layers=0), stats=EVERY, label_smoothing=label_smoothing)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_own_loss(stock, patched, batch(), label_smoothing=label_smoothing)


@pytest.mark.parametrize("return_dict", [True, False])
def test_beside_real_logits_they_follow_what_changes_those(return_dict):
    _, patched = with_patched_copy(tiny("mixtral"), stats=["log_prob"])
    patched.lm_head.register_forward_hook(lambda _, args, logits: logits / 2)
    arguments = batch()
    with torch.no_grad():
        logits = patched.eval()(**arguments).logits
        stats = patched(**arguments, return_dict=return_dict)[-1]
    torch.testing.assert_close(stats.log_prob, stock_stats(logits, arguments["labels"]).log_prob)


def test_a_second_derivative_is_refused():
    _, patched = with_patched_copy(tiny(), stats=["entropy"])
    entropy = patched(**batch()).token_stats.entropy.sum()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(entropy, patched.lm_head.weight, create_graph=True)
