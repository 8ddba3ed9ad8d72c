"""Two steps of each real trainer, stock against patched."""

import importlib
import re
import warnings

import pytest

import tkernels as tk
from tests.integrations.transformers.support import tiny, transformers
from tests.integrations.trl.support import TRAINERS, assert_same_training, build_trainer, op_of, spy_on, train
from tests.support import ROOT, tier
from tkernels.integrations import transformers as transformers_integration
from tkernels.integrations.trl import patch, unpatch
from tkernels.offline.meter import Meter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tkernels")]


def assert_trains_as_stock(name, folder, patch_first=True, **options):
    """With the function for the process before the trainer is built, or with `tk.patch` after."""
    expected = train(build_trainer(name, folder, **options))
    if patch_first:
        patch()
    trainer = build_trainer(name, folder, **options)
    if not patch_first:
        tk.patch(trainer)
    with spy_on(op_of(name)) as op:
        actual = train(trainer)
    assert op.call_count >= 4
    assert_same_training(actual, expected)


@pytest.mark.parametrize("name", TRAINERS)
def test_loss_gradient_norm_and_metrics_are_the_stock_trainers(name, tmp_path):
    assert_trains_as_stock(name, tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=tier(ci=name in ("GRPO", "Distillation"))) for name in TRAINERS]
)
def test_lora_with_the_patch_put_on_after_the_trainer_is_built(name, tmp_path):
    assert_trains_as_stock(name, tmp_path, patch_first=False, lora=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"torch_compile": True, "torch_compile_backend": "aot_eager"}),
        ("GRPO", {"entropy_coef": 0.1}),
        ("GRPO", {"top_entropy_quantile": 0.5}),
        ("Distillation", {"beta": 0.0}),
        ("Distillation", {"beta": 0.5}),
    ],
    ids=str,
)
def test_options_that_change_what_the_head_is_asked_for(name, options, tmp_path):
    assert_trains_as_stock(name, tmp_path, **options)


@pytest.mark.versions
@pytest.mark.parametrize("name", ["SFT", "Distillation"])
def test_the_kernels_train_so_too(name, tmp_path, interpreted):
    with Meter() as meter:
        assert_trains_as_stock(name, tmp_path)
    assert meter.kernel_launches > 0


def test_mixed_precision_is_as_accurate_as_the_stock_trainers(tmp_path):
    def changes(**options):
        return train(build_trainer("SFT", tmp_path, **options))[1]

    exact, expected = changes(), changes(bf16=True)
    patch()
    with spy_on("linear_token_stats") as op:
        actual = changes(bf16=True)
    assert op.called
    assert 0 < (actual - exact).norm() <= 2 * (expected - exact).norm()


@pytest.mark.parametrize(
    ("name", "patch_first", "lora"),
    [
        ("SFT", True, False),
        ("SFT", False, False),
        ("Distillation", True, False),
        pytest.param("SFT", True, True, marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, patch_first, True, marks=pytest.mark.exhaustive)
            for name in ("DPO", "KTO", "GRPO", "RLOO", "Distillation")
            for patch_first in (True, False)
        ),
    ],
)
def test_the_transformers_patch_points_to_this_one(name, patch_first, lora, tmp_path):
    expected, _ = train(build_trainer(name, tmp_path, tiny(), lora))
    model = tiny()
    if patch_first:
        transformers_integration.patch(model)
    trainer = build_trainer(name, tmp_path, model, lora)
    if not patch_first:
        transformers_integration.patch(model)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        logs, _ = train(trainer)
    (message,) = {str(warning.message) for warning in said if "tkernels" in str(warning.message)}
    assert "Unpatch the model, and call tk.patch(trainer)" in message
    assert logs == expected


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_z_loss_of_the_transformers_patch_raises(patch_first, tmp_path):
    model = tiny()
    if patch_first:
        transformers_integration.patch(model, z_loss=0.1)
    trainer = build_trainer("SFT", tmp_path, model)
    if not patch_first:
        transformers_integration.patch(model, z_loss=0.1)
    with pytest.raises(ValueError, match=r"cannot apply.*z_loss.*this TRL trainer"):
        trainer.train()


@pytest.mark.versions
def test_a_trainer_that_uses_neither_head_is_named_once_until_the_patch_is_off(tmp_path):
    patch()
    trainer = build_trainer("SFT", tmp_path, label_smoothing_factor=0.1)
    with pytest.warns(UserWarning, match="saves nothing under this SFTTrainer") as said:
        train(trainer)
    assert sum("tkernels" in str(warning.message) for warning in said) == 1
    unpatch()
    assert type(trainer).train is transformers.Trainer.train


@pytest.mark.parametrize(
    "name", [pytest.param("gemma2", marks=pytest.mark.versions), pytest.param("mixtral", marks=pytest.mark.exhaustive)]
)
def test_sfts_label_smoothing_is_fused_in_training_and_evaluation(name, tmp_path):
    stock, patched = (build_trainer("SFT", tmp_path, tiny(name), label_smoothing_factor=0.1) for _ in range(2))
    expected, expected_loss = train(stock), stock.evaluate(stock.train_dataset)["eval_loss"]
    tk.patch(patched).model.lm_head.register_forward_hook(lambda *_: pytest.fail("the logits were built"))
    assert_same_training(train(patched), expected)
    assert patched.evaluate(patched.train_dataset)["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert type(tk.unpatch(patched)) is type(stock)


def test_the_example_of_the_manual(tmp_path):
    code, _ = re.findall(r"```py\n(.*?)```", (ROOT / "docs/trl.md").read_text("utf-8"), re.DOTALL)
    with spy_on("linear_token_stats") as op:
        exec(code, {"trainer": build_trainer("SFT", tmp_path)})
    assert (op.called, is_patched()) == (True, False)


def is_patched():
    return not isinstance(importlib.import_module("trl.trainer.utils")._ChunkedLogProbFunction, type)


def test_trl_stays_patched_until_its_last_trainer_is_unpatched(tmp_path):
    first, second, third = (build_trainer("SFT", tmp_path) for _ in range(3))
    tk.patch(first)
    tk.patch(second)
    tk.unpatch(first)
    tk.unpatch(third)
    assert is_patched()
    tk.unpatch(second)
    assert not is_patched()


def as_gkd(trainer, monkeypatch):
    """It inherits from SFTTrainer."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainer.__class__ = importlib.import_module("trl.experimental.gkd").GKDTrainer


def with_a_loss_function(trainer, monkeypatch):
    trainer.compute_loss_func = print


def under_zero_3(trainer, monkeypatch):
    monkeypatch.setattr("tkernels.integrations.trl.trainer.is_deepspeed_zero3_enabled", lambda: True)


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (as_gkd, {}, ValueError, "GKDTrainer uses neither"),
        (with_a_loss_function, {}, ValueError, "compute_loss_func needs the logits"),
        (under_zero_3, {}, ValueError, "ZeRO-3"),
        (None, {"z_loss": 0.1}, TypeError, "only memory_budget for this SFTTrainer.*z_loss"),
        (None, {"memory_budget": -1}, ValueError, "memory_budget"),
    ],
)
def test_what_cannot_be_done_raises_and_changes_nothing(change, options, error, message, tmp_path, monkeypatch):
    trainer = build_trainer("SFT", tmp_path)
    if change is not None:
        change(trainer, monkeypatch)
    kind = type(trainer)
    with pytest.raises(error, match=message):
        tk.patch(trainer, **options)
    assert (type(trainer), is_patched()) == (kind, False)


def test_a_smoother_of_the_users_is_refused_and_one_set_later_is_used(tmp_path):
    class Doubling(transformers.trainer_pt_utils.LabelSmoother):
        def __call__(self, *args, **kwargs):
            return 2 * super().__call__(*args, **kwargs)

    stock, patched = (build_trainer("SFT", tmp_path, label_smoothing_factor=0.1) for _ in range(2))
    tk.patch(patched)
    stock.label_smoother = patched.label_smoother = Doubling(0.1)
    with pytest.raises(ValueError, match="label_smoother is not Trainer's own"):
        tk.patch(stock)
    actual, expected = (trainer.evaluate(trainer.train_dataset)["eval_loss"] for trainer in (patched, stock))
    assert actual == pytest.approx(expected, rel=1e-5)
    tk.unpatch(patched)


def test_a_patch_of_the_process_outlasts_a_trainers(tmp_path):
    patch(memory_budget=10**9)
    tk.unpatch(tk.patch(build_trainer("SFT", tmp_path)))
    assert importlib.import_module("trl.trainer.utils")._ChunkedLogProbFunction.memory_budget == 10**9
