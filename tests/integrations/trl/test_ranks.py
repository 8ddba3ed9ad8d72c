"""TRL's two heads on models that FSDP2 shards over two real ranks, stock against patched."""

import importlib

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.integrations.transformers.support import assert_same_tensors, batch, gradients, tiny
from tests.integrations.trl.support import spy_on
from tests.ranks import WORLD_SIZE, on_two_ranks
from tkernels.integrations.trl import patch, unpatch

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.xdist_group("trl ranks")]

CASES = [(op, alone) for op in ("linear_token_stats", "linear_distill_loss") for alone in (False, True)]


def sharded(model, mesh, head_alone):
    for unit in (*model.model.layers, *([model.lm_head] if head_alone else []), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def with_log_probs(model, teacher):
    importlib.import_module("trl.trainer.utils").add_fused_lm_head(model, outputs=("log_probs", "entropy"))

    def loss(arguments):
        output = model(**arguments, fused_lm_head=True)
        return output.loss - 0.1 * output.entropy.mean()

    return loss


def with_divergence(model, teacher):
    """As in DistillationTrainer, the loss is taken inside the student's forward, and the teacher's head is sharded."""
    trainer = importlib.import_module("trl.trainer.distillation_trainer")

    def forward(input_ids, labels):
        hidden = model.model(input_ids).last_hidden_state
        heads = model.lm_head, teacher.lm_head
        return trainer._chunked_divergence_loss(
            *(hidden, hidden.detach().flip(-1), heads[0].weight, heads[1].weight, labels != -100, 0.3),
            student_lm_head_bias=heads[0].bias,
            teacher_lm_head_bias=heads[1].bias,
        )[0]

    model.forward = forward
    return lambda arguments: model(**arguments)


def train(rank, device, mesh, op, head_alone):
    model, teacher = (sharded(tiny("phi").to(device), mesh, head_alone) for _ in range(2))
    teacher.requires_grad_(False)
    loss_of = (with_log_probs if op == "linear_token_stats" else with_divergence)(model, teacher)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = []
    with spy_on(op) as spy:
        for index in range(2):
            loss = loss_of(batch(device, seed=WORLD_SIZE * index + rank))
            loss.backward()
            steps.append((loss.detach(), {name: value.full_tensor() for name, value in gradients(model).items()}))
            optimizer.step()
            optimizer.zero_grad()
    return steps, spy.call_count


def run_everything(rank, device):
    mesh = init_device_mesh(device.type, (WORLD_SIZE,))
    results = {}
    for case in CASES:
        stock = train(rank, device, mesh, *case)
        patch()
        results[case] = stock, train(rank, device, mesh, *case)
        unpatch()
    return results


@pytest.fixture(scope="module")
def ranks():
    pytest.importorskip("trl")
    return on_two_ranks(run_everything)


@pytest.mark.parametrize(("op", "head_alone"), CASES)
def test_each_rank_has_the_stock_loss_and_gradients(ranks, op, head_alone):
    for results in ranks:
        (expected_steps, stock_calls), (steps, calls) = results[op, head_alone]
        assert (stock_calls, calls) == (0, 2)
        for (loss, found), (expected_loss, expected) in zip(steps, expected_steps, strict=True):
            torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
            assert "lm_head.weight" in found
            assert_same_tensors(found, expected)
