import copy
import math
import re

import pytest
import torch

import tkernels as tk
from tests.integrations.transformers.support import (
    assert_same_step,
    assert_same_tensors,
    batch,
    own_loss,
    pair,
    stock_stats,
    tiny,
    transformers,
    with_patched_copy,
)
from tests.support import ROOT
from tkernels.integrations.transformers import patch, unpatch

accelerate = pytest.importorskip("accelerate")


# Their counts of labels differ, so a mean of means would show. Trainer must drop the column that forward does not name.
ROWS = [{**{name: value[0] for name, value in batch(seed=seed % 4).items()}, "text": "unused"} for seed in range(8)]


pytestmark = pytest.mark.usefixtures("own_trainer_state")


def build(model, folder, rows=ROWS, kind=transformers.Trainer, others=None, **options):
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
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows, **(others or {}))


def train(model, folder, rows=ROWS, **options):
    return run(build(model, folder, rows, **options))


def run(trainer):
    """The logged losses, the change of each weight, and whether each forward built logits."""
    model = trainer.model
    torch.manual_seed(0)
    before = {name: value.detach().clone() for name, value in model.named_parameters()}
    built_logits = set()
    with model.register_forward_hook(lambda _, args, output: built_logits.add(output.logits is not None)):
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
    with pytest.warns(UserWarning, match=r"label_smoothing_factor.*tk\.patch\(trainer\)"):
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


def test_a_trainer_starts_from_the_options_of_its_patched_model(tmp_path):
    def trainer(model):
        return build(model, tmp_path, label_smoothing_factor=0.1)

    expected = run(tk.patch(trainer(tiny()), z_loss=0.1))[1]
    assert torch.equal(run(tk.patch(trainer(tk.patch(tiny(), z_loss=0.1)), stats=["argmax"]))[1], expected)
    without = run(tk.patch(trainer(tk.patch(tiny(), z_loss=0.1)), z_loss=0.0))[1]
    assert without[0] < expected[0] - 1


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


def assert_trains_as_stock(stock, patched):
    _, *expected, _ = run(stock)
    _, losses, changes, built_logits = run(patched)
    assert built_logits == {False}
    torch.testing.assert_close(losses, expected[0])
    assert_same_tensors(changes, expected[1])


def assert_evaluates_as_stock(stock, patched):
    logits = []
    with patched.model.register_forward_hook(lambda _, args, output: logits.append(output.logits)):
        assert patched.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert logits == [None]
    expected, actual = (trainer.predict(trainer.eval_dataset) for trainer in (stock, patched))
    torch.testing.assert_close(actual.predictions, expected.predictions, rtol=0, atol=1e-4)
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("llama", 0.0),
        pytest.param("gemma2", 0.1, marks=pytest.mark.versions),
        # Its own loss leaves out the count of items.
        ("bart", 0.1),
        # Trainer's smoothing leaves out its router's loss.
        pytest.param("mixtral", 0.1, marks=pytest.mark.slow),
    ],
)
def test_a_patched_trainer_has_the_stock_losses_in_training_and_evaluation(name, factor, tmp_path):
    rows = [{**row, "decoder_input_ids": row["input_ids"]} for row in ROWS]
    stock, patched = (build(tiny(name), tmp_path, rows, label_smoothing_factor=factor) for _ in range(2))
    assert tk.patch(patched) is patched
    assert_trains_as_stock(stock, patched)
    assert_evaluates_as_stock(stock, patched)
    with torch.no_grad():
        assert patched.model.eval()(**batch()).logits is not None


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("change", ["no count of items", "tuples", "LoRA"])
def test_smoothing_under_other_ways_to_call_the_model(change, tmp_path):
    def trainer(is_patched):
        model = tiny()
        if change == "tuples":
            model.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"return_dict": False}), with_kwargs=True)
        if change == "no count of items":
            model.accepts_loss_kwargs = False
        if change == "LoRA":
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        trainer = build(model, tmp_path, label_smoothing_factor=0.1)
        return tk.patch(trainer) if is_patched else trainer

    expected, actual = (trainer(is_patched).train().training_loss for is_patched in (False, True))
    assert actual == pytest.approx(expected, rel=1e-6)


def test_smoothing_still_shifts_the_labels_of_a_model_that_fsdp2_has_renamed(tmp_path):
    stock, patched = (build(tiny(), tmp_path, label_smoothing_factor=0.1) for _ in range(2))
    patched.model.__class__ = type("FSDPLlamaForCausalLM", (type(patched.model),), {})
    assert_evaluates_as_stock(stock, tk.patch(patched))


class WithOwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs["labels"]
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        stats = output.token_stats if "token_stats" in output else stock_stats(output.logits, labels)
        loss = loss + own_loss(tk.TokenStats(stats.log_prob, stats.entropy))
        return (loss, output) if return_outputs else loss


@pytest.mark.filterwarnings("error:tkernels")
@pytest.mark.parametrize("factor", [0.0, pytest.param(0.1, marks=pytest.mark.versions)])
def test_a_subclass_gets_statistics_in_every_step_and_predictions_stay_the_logits(factor, tmp_path):
    stock, patched = (build(tiny(), tmp_path, kind=WithOwnLoss, label_smoothing_factor=factor) for _ in range(2))
    tk.patch(patched, stats=["log_prob", "entropy"])
    assert_trains_as_stock(stock, patched)
    assert_evaluates_as_stock(stock, patched)


@pytest.mark.filterwarnings("error:tkernels")
def test_statistics_outlast_mixed_precision_which_rebuilds_the_output(tmp_path):
    trainer = tk.patch(build(tiny(), tmp_path, kind=WithOwnLoss, bf16=True), stats=["log_prob"])
    assert run(trainer)[3] == {False}
    assert trainer.predict(ROWS).predictions.shape[0] == len(ROWS)


@pytest.mark.parametrize("undo", [tk.unpatch, lambda trainer: unpatch(trainer.model)], ids=["trainer", "model alone"])
def test_an_unpatched_trainer_is_the_stock_one_again(undo, tmp_path):
    stock, patched = (build(tiny(), tmp_path, label_smoothing_factor=0.1) for _ in range(2))
    undo(tk.patch(tk.patch(patched), skip_ignored=True))
    assert torch.equal(run(patched)[1], run(stock)[1])
    assert patched.evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]
    assert type(tk.unpatch(patched)) is transformers.Trainer


@pytest.mark.filterwarnings("error:tkernels")
def test_each_model_of_model_init_is_patched(tmp_path):
    trainer = tk.patch(build(None, tmp_path, others={"model_init": lambda: tiny()}), stats=["argmax"])
    first = trainer.model
    trainer.train()
    assert trainer.model is not first
    assert trainer.model(**batch()).token_stats.argmax is not None


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tkernels")
def test_liger_keeps_its_other_kernels(tmp_path, monkeypatch):
    """Granite's are those that would replace torch's cross entropy. The others cannot run on a CPU."""
    liger = pytest.importorskip("liger_kernel.transformers")
    on_a_cpu = {"rope": False, "rms_norm": False, "swiglu": False}
    apply, given = liger._apply_liger_kernel_to_instance, []
    monkeypatch.setattr(
        liger, "_apply_liger_kernel_to_instance", lambda **options: given.append(options) or apply(**options | on_a_cpu)
    )
    for name in ("llama", "granite"):
        stock = build(tiny(name), tmp_path, label_smoothing_factor=0.1)
        patched = tk.patch(build(tiny(name), tmp_path, label_smoothing_factor=0.1, use_liger_kernel=True))
        assert_trains_as_stock(stock, patched)
        assert_evaluates_as_stock(stock, patched)
        assert given[-1].keys().isdisjoint(on_a_cpu)
        assert patched.args.liger_kernel_config is None


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tkernels")
def test_the_recipes_of_the_manual_give_what_the_logits_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *first, last = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text("utf-8"), re.DOTALL)
    exec("\n".join(first), page := {})
    model, tokens = page["model"], page["tokens"]

    def stock_output():
        output = tk.unpatch(copy.deepcopy(model))(tokens, labels=tokens)
        return output.loss, stock_stats(output.logits, tokens)

    loss, stats = stock_output()
    torch.testing.assert_close(page["eval_loss"], loss)
    torch.testing.assert_close(page["entropy"], stats.entropy[:, 1:].mean())
    assert page["accuracy"] == (stats.argmax == tokens)[:, 1:].float().mean()

    exec(last, page)
    actual = page["trainer"].compute_loss(model, {"input_ids": tokens, "labels": tokens}, num_items_in_batch=30)
    log_prob = stock_output()[1].log_prob
    torch.testing.assert_close(actual, -(log_prob.exp() * log_prob).sum() / 30)


def with_another_smoother(trainer):
    trainer.label_smoother = lambda *args, **kwargs: 0


def with_ligers_forward(trainer):
    trainer.model.forward = lambda **_: None
    trainer.model.forward.__module__ = "liger_kernel.transformers.model.llama"


LIGERS_LOSS = {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": True}}
SMOOTHED = {"label_smoothing_factor": 0.1}


@pytest.mark.parametrize(
    ("name", "settings", "change", "options", "message"),
    [
        ("llama", {"others": {"compute_loss_func": print}}, None, {}, "compute_loss_func needs the logits.*stats="),
        ("llama", SMOOTHED, None, {"label_smoothing": 0.1}, "label_smoothing must stay 0"),
        ("llama", SMOOTHED, with_another_smoother, {}, "label_smoother is not Trainer's own"),
        ("trocr", SMOOTHED, None, {}, "disagree on whether to shift"),
        ("llama", LIGERS_LOSS, None, {}, "asks for Liger's fused_linear_cross_entropy"),
        ("llama", {"use_liger_kernel": True}, with_ligers_forward, {}, "Liger has already replaced"),
        ("llama", {"use_liger_kernel": True}, None, {"z_loss": -1}, "z_loss"),
        ("llama", {}, None, {"stats": ["accuracy"]}, "stats must name"),
    ],
)
def test_what_cannot_be_done_raises_and_changes_nothing(name, settings, change, options, message, tmp_path):
    trainer = build(tiny(name), tmp_path, **settings)
    if change is not None:
        change(trainer)

    def state():
        return type(trainer), set(vars(trainer)), set(vars(trainer.model)), trainer.args.to_dict()

    before = state()
    with pytest.raises(ValueError, match=message):
        tk.patch(trainer, **options)
    assert state() == before


class MovesItsInputs(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, {name: value.to("cpu") for name, value in inputs.items()}, *args, **kwargs)


class WantsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, skip_logits=False)
        loss = output.logits.square().mean()
        return (loss, output) if return_outputs else loss


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny()
        self.config = self.inner.config

    def forward(self, input_ids, labels=None):
        return self.inner(input_ids, labels=labels)


@pytest.mark.parametrize(
    ("make", "kind"), [(tiny, MovesItsInputs), (tiny, WantsLogits), (Wrapper, transformers.Trainer)]
)
def test_an_evaluation_adds_nothing_to_the_inputs(make, kind, tmp_path):
    stock, patched = (build(make(), tmp_path, kind=kind) for _ in range(2))
    assert tk.patch(patched).evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


def test_trainers_smoothing_of_a_wrappers_logits_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the logits of the Wrapper around the model"):
        tk.patch(build(Wrapper(), tmp_path, label_smoothing_factor=0.1))
