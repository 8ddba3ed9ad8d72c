"""Two steps of each real trainer, stock against patched."""

import warnings

import pytest

from tests.integrations.transformers.support import tiny, transformers
from tests.integrations.trl.support import TRAINERS, assert_same_training, build_trainer, op_of, spy_on, train
from tests.support import tier
from tkernels.integrations import transformers as transformers_integration
from tkernels.integrations.trl import patch, unpatch
from tkernels.offline.meter import Meter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tkernels")]


def assert_trains_as_stock(name, folder, patch_first=True, **options):
    expected = train(build_trainer(name, folder, **options))
    if patch_first:
        patch()
    trainer = build_trainer(name, folder, **options)
    if not patch_first:
        patch()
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
    assert "Call tkernels.integrations.trl.patch()" in message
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
