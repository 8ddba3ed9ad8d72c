import copy
import math

import pytest
import torch

from tests.integrations.transformers.support import (
    assert_same_step,
    assert_same_tensors,
    batch,
    pair,
    tiny,
    transformers,
    with_patched_copy,
)
from tkernels.integrations.transformers import patch, unpatch

accelerate = pytest.importorskip("accelerate")


# Their counts of labels differ, so a mean of means would show. Trainer must drop the column that forward does not name.
ROWS = [{**{name: value[0] for name, value in batch(seed=seed % 4).items()}, "text": "unused"} for seed in range(8)]


@pytest.fixture(autouse=True)
def forget_the_precision(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(model, folder, rows=ROWS, **options):
    """The logged losses, the change of each weight, and whether each forward built logits."""
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_steps=2,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    built_logits = set()
    with model.register_forward_hook(lambda _, args, output: built_logits.add(output.logits is not None)):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert len(losses) == 2
    changes = {name: value.detach() - before[name] for name, value in model.named_parameters()}
    return trainer, losses, changes, built_logits


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.versions
def test_gradient_accumulation_and_prediction(tmp_path):
    (stock, *expected, _), (patched, losses, changes, built_logits) = (train(model, tmp_path) for model in pair())
    assert built_logits == {False}
    torch.testing.assert_close(losses, expected[0])
    assert_same_tensors(changes, expected[1])
    torch.testing.assert_close(patched.predict(ROWS).predictions, stock.predict(ROWS).predictions, rtol=0, atol=1e-4)


@pytest.mark.versions
def test_mixed_precision_which_wraps_forward(tmp_path):
    stock, patched = pair()
    _, _, exact, _ = train(tiny(), tmp_path)
    _, _, expected, _ = train(stock, tmp_path, bf16=True)
    _, _, actual, built_logits = train(patched, tmp_path, bf16=True)
    assert built_logits == {False}
    ours, theirs = (torch.cat([(side[name] - exact[name]).flatten() for name in exact]) for side in (actual, expected))
    assert 0 < ours.norm() <= 2 * theirs.norm()
    unpatch(patched)
    assert patched(**batch()).logits is not None


@pytest.mark.slow
def test_label_smoothing_stays_right_and_warns_that_nothing_is_saved(tmp_path):
    stock, patched = pair()
    _, expected, _, _ = train(stock, tmp_path, label_smoothing_factor=0.1)
    with pytest.warns(UserWarning, match=r"label_smoothing_factor.*patch\(model, label_smoothing="):
        _, actual, _, built_logits = train(patched, tmp_path, label_smoothing_factor=0.1)
    assert built_logits == {True}
    assert torch.equal(actual, expected)


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("name", ["llama", "bart", pytest.param("distilbert", marks=pytest.mark.exhaustive)])
@pytest.mark.versions
def test_the_patchs_label_smoothing_is_trainers(name, tmp_path):
    """The last two take Trainer's count of items, and leave it out of their own loss."""
    stock, patched = with_patched_copy(tiny(name), label_smoothing=0.1)
    rows = [{**row, "decoder_input_ids": row["input_ids"]} for row in ROWS]
    _, *expected, _ = train(stock, tmp_path, rows, label_smoothing_factor=0.1)
    _, losses, changes, built_logits = train(patched, tmp_path, rows)
    assert built_logits == {False}
    torch.testing.assert_close(losses, expected[0])
    assert_same_tensors(changes, expected[1])


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.versions
def test_a_fused_evaluation(tmp_path):
    stock, patched = (train(model, tmp_path)[0] for model in with_patched_copy(tiny(), fused_eval=True))
    logits = []
    patched.model.register_forward_hook(lambda _, args, output: logits.append(output.logits))
    assert patched.evaluate(ROWS)["eval_loss"] == pytest.approx(stock.evaluate(ROWS)["eval_loss"], rel=1e-5)
    assert logits == [None]
    torch.testing.assert_close(patched.predict(ROWS).predictions, stock.predict(ROWS).predictions, rtol=0, atol=1e-4)
    patched.compute_metrics = lambda found: {"rows": len(found.predictions)}
    assert patched.evaluate(ROWS)["eval_rows"] == len(ROWS)


@pytest.mark.filterwarnings("ignore:tkernels saves nothing")
@pytest.mark.versions
def test_a_z_loss_that_trainer_would_leave_out_raises(tmp_path):
    _, patched = with_patched_copy(tiny(), z_loss=0.1)
    with pytest.raises(ValueError, match=r"cannot apply.*z_loss.*label_smoothing_factor"):
        train(patched, tmp_path, label_smoothing_factor=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("bf16", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_ligers_forward_in_place_of_the_patch_is_named_with_advice_that_works(bf16, tmp_path):
    pytest.importorskip("liger_kernel")
    on_a_cpu = {"rope": False, "rms_norm": False, "swiglu": False}

    def with_liger(z_loss, **config):
        model = with_patched_copy(tiny(), z_loss=z_loss)[1]
        return train(model, tmp_path, bf16=bf16, use_liger_kernel=True, liger_kernel_config=on_a_cpu | config)[1]

    for z_loss, kind in ((0.1, ValueError), (0.0, UserWarning)):
        with pytest.raises(kind, match=r'liger_kernel\S* has replaced.*"fused_linear_cross_entropy": False'):
            with_liger(z_loss)
    expected = train(with_patched_copy(tiny(), z_loss=0.1)[1], tmp_path, bf16=bf16)[1]
    assert torch.equal(with_liger(0.1, fused_linear_cross_entropy=False), expected)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_head_that_accelerate_offloads(order):
    stock, model = (tiny().requires_grad_(False) for _ in range(2))
    for each in (stock, model):
        each.model.norm.requires_grad_()
    actions = [lambda: accelerate.cpu_offload(model.lm_head, torch.device("cpu")), lambda: patch(model)]
    for action in actions if order == "before" else reversed(actions):
        action()
    assert model.lm_head.weight.is_meta
    assert_same_step(stock, model, **batch())
    unpatch(model)
    assert torch.equal(model(**batch()).logits, stock(**batch()).logits)


@pytest.mark.parametrize("unpatched", [False, True])
def test_a_copy_made_under_mixed_precision_runs_its_own_weights(unpatched):
    _, model = pair()
    model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    if unpatched:
        unpatch(model)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.detach().zero_()
    output = twin(**batch())
    output.loss.backward()
    assert (output.logits is not None) == unpatched
    assert output.loss.item() == pytest.approx(math.log(twin.config.vocab_size))
    assert (twin.lm_head.weight.grad is not None, model.lm_head.weight.grad) == (True, None)
