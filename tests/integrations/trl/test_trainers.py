"""Two steps of each real trainer, stock against patched."""

import warnings

import pytest
import torch

from tests.integrations.transformers.support import assert_same_tensors, tiny
from tests.integrations.trl.support import TRAINERS, build_trainer, spy_on, train
from tkernels.integrations import transformers as transformers_integration
from tkernels.integrations.trl import patch
from tkernels.offline.meter import Meter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:tkernels")]


def op_of(name):
    return "linear_distill_loss" if name == "Distillation" else "linear_token_stats"


def assert_trains_as_stock(name, folder, patch_first=True, **options):
    expected_logs, expected_changes = train(build_trainer(name, folder, **options))
    if patch_first:
        patch()
    trainer = build_trainer(name, folder, **options)
    if not patch_first:
        patch()
    with spy_on(op_of(name)) as op:
        logs, changes = train(trainer)
    assert op.call_count >= 4
    for log, expected in zip(logs, expected_logs, strict=True):
        assert log["grad_norm"] > 0
        # The floor is for differences of log-probabilities near 20, such as DPO's rewards.
        assert log == pytest.approx(expected, rel=1e-5, abs=2e-6, nan_ok=True)
    assert_same_tensors(
        *({"all": torch.cat([each.flatten() for each in side.values()])} for side in (changes, expected_changes))
    )


@pytest.mark.parametrize("name", TRAINERS)
def test_loss_gradient_norm_and_metrics_are_the_stock_trainers(name, tmp_path):
    assert_trains_as_stock(name, tmp_path)


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation"])
def test_lora_with_the_patch_put_on_after_the_trainer_is_built(name, tmp_path):
    assert_trains_as_stock(name, tmp_path, patch_first=False, lora=True)


@pytest.mark.versions
@pytest.mark.parametrize("name", ["SFT", "Distillation"])
def test_the_kernels_train_so_too(name, tmp_path, interpreted):
    with Meter() as meter:
        assert_trains_as_stock(name, tmp_path)
    assert meter.kernel_launches > 0


def test_mixed_precision_is_as_accurate_as_the_stock_trainers(tmp_path):
    def changes(**options):
        return torch.cat([each.flatten() for each in train(build_trainer("SFT", tmp_path, **options))[1].values()])

    exact, expected = changes(), changes(bf16=True)
    patch()
    with spy_on("linear_token_stats") as op:
        actual = changes(bf16=True)
    assert op.called
    assert 0 < (actual - exact).norm() <= 2 * (expected - exact).norm()


@pytest.mark.parametrize(
    ("name", "patch_first", "lora"),
    [("SFT", True, False), ("SFT", False, False), ("SFT", True, True), ("Distillation", True, False)],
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
