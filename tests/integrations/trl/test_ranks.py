"""Real trainers whose models FSDP2 shards over two real ranks, stock against patched."""

import os
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard, distribute_tensor

from tests.integrations.trl.support import assert_same_training, build_trainer, op_of, saved_model, spy_on, train
from tests.ranks import WORLD_SIZE, on_two_ranks
from tkernels.integrations.trl import patch, unpatch

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True, "cpu_ram_efficient_loading": False}}


def let_accelerate_shard_on_cpus():
    """It offers FSDP only to ranks that it takes for accelerators. This lasts as long as the rank's process."""
    from accelerate import DistributedType, PartialState

    start, barrier = PartialState.__init__, torch.distributed.barrier

    def start_as_gpus(state, *args, **kwargs):
        start(state, *args, **kwargs)
        if state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = DistributedType.MULTI_GPU

    mock.patch.object(PartialState, "__init__", start_as_gpus).start()
    mock.patch.object(torch.distributed, "barrier", lambda *args, device_ids=None, **kw: barrier(*args, **kw)).start()


def train_sharded(name, folder, device):
    trainer = build_trainer(name, folder, use_cpu=device.type == "cpu", **FSDP2)
    with spy_on(op_of(name)) as op:
        training = train(trainer)
    assert isinstance(trainer.model, FSDPModule)
    return training, op.call_count


def distil_through_sharded_heads(rank, device):
    """A head that is an FSDP2 unit of its own is never called, and so never gathered.

    Gives this rank's shards of the head's gradient, and those of the whole batch's by TRL's function on plain tensors.
    """
    from trl.trainer import distillation_trainer

    mesh = init_device_mesh(device.type, (WORLD_SIZE,))
    torch.manual_seed(0)
    heads = [torch.randn(shape, device=device) for shape in ((37, 8), (37,), (37, 8), (37,))]
    hidden, teacher_hidden = torch.randn(2, WORLD_SIZE, 3, 8, device=device)

    def gradients(rows, weight, bias, teacher_weight, teacher_bias):
        mask, leaves = torch.ones_like(hidden[rows, :, 0]), (weight.requires_grad_(), bias.requires_grad_())
        loss, *_ = distillation_trainer._chunked_divergence_loss(
            *(hidden[rows], teacher_hidden[rows], weight, teacher_weight, mask, 0.3),
            student_lm_head_bias=bias,
            teacher_lm_head_bias=teacher_bias,
        )
        return torch.autograd.grad(loss, leaves)

    with spy_on("linear_distill_loss") as op:
        actual = gradients(slice(rank, rank + 1), *[distribute_tensor(x, mesh, [Shard(0)]) for x in heads])
    op.assert_called_once()
    unpatch()
    return [x.to_local() for x in actual], [x.chunk(WORLD_SIZE)[rank] for x in gradients(slice(None), *heads)]


def run_everything(rank, device, folder, names):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORLD_SIZE, "LOCAL_WORLD_SIZE": WORLD_SIZE}
    # With CI set, a trainer does not report its use to the Hub.
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1", CI="true")
    if device.type == "cpu":
        let_accelerate_shard_on_cpus()
    results = []
    for prepare in (unpatch, patch):
        prepare()
        results.append({name: train_sharded(name, folder, device) for name in names})
    return *results, distil_through_sharded_heads(rank, device)


@pytest.mark.parametrize(
    "names",
    [("SFT", "Distillation"), pytest.param(("DPO", "KTO", "GRPO", "RLOO"), marks=pytest.mark.exhaustive)],
    ids=" ".join,
)
def test_each_rank_trains_as_it_does_unpatched(names, tmp_path):
    pytest.importorskip("trl")
    for name in names:
        saved_model(name, tmp_path)
    for stock, patched, head_gradients in on_two_ranks(run_everything, tmp_path, names):
        for name in names:
            (expected, stock_calls), (actual, calls) = stock[name], patched[name]
            assert (stock_calls, calls >= 4) == (0, True), name
            assert_same_training(actual, expected)
        torch.testing.assert_close(*head_gradients)
