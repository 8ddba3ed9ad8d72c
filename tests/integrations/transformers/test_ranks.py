"""A patched model on two real ranks, against the stock model on one."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.integrations.transformers.support import assert_same_tensors, batch, gradients, tiny
from tests.ranks import WORLD_SIZE, on_two_ranks
from tkernels.integrations.transformers import patch

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.xdist_group("transformers ranks")]

STEPS = 2


def with_ddp(model, mesh):
    patch(model)
    return DistributedDataParallel(model)


def shard(model, mesh, *units):
    for unit in (*model.model.layers, *units, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return model


def with_the_head_sharded_alone(model, mesh):
    patch(model)
    return shard(model, mesh, model.lm_head)


def with_the_head_sharded_with_the_norm(model, mesh):
    patch(model)
    return shard(model, mesh, [model.model.norm, model.lm_head])


def with_the_head_sharded_in_the_root(model, mesh):
    patch(model)
    return shard(model, mesh)


def with_the_heads_output_cast_to_bfloat16(model, mesh):
    """The cast is meant for logits, and must not round the loss."""
    patch(model)
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    return shard(model, mesh)


def patched_after_sharding(model, mesh):
    patch(shard(model, mesh, model.lm_head))
    return model


def with_a_later_bias_sharded_with_the_head(model, mesh):
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    patch(model)
    return model


SETUPS = {
    with_ddp: "gemma2",
    with_the_head_sharded_alone: "phi",
    with_the_head_sharded_with_the_norm: "llama",
    with_the_head_sharded_in_the_root: "tied llama",
    with_the_heads_output_cast_to_bfloat16: "qwen3",
    patched_after_sharding: "granite",
    with_a_later_bias_sharded_with_the_head: "untied esm",
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def train(rank, device, mesh, setup):
    model = tiny(SETUPS[setup]).to(device)
    wrapped = setup(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = []
    for index in range(STEPS):
        output = wrapped(**batch(device, seed=WORLD_SIZE * index + rank))
        resharded = isinstance(model.get_output_embeddings().weight, DTensor)
        output.loss.backward()
        found = {name: whole(value) for name, value in gradients(model).items()}
        steps.append((output.loss.detach(), output.logits, resharded, found))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def step_with_a_tensor_parallel_head(device, mesh):
    model = tiny().to(device)
    patch(model)
    parallelize_module(model.lm_head, mesh, ColwiseParallel())
    try:
        model(**batch(device))
    except ValueError as error:
        return str(error)


def patch_a_head_that_fsdp1_wraps_alone(device):
    model = tiny().to(device)
    model.lm_head = FullyShardedDataParallel(model.lm_head, device_id=device)
    try:
        patch(model)
    except ValueError as error:
        return str(error)


def run_everything(rank, device):
    mesh = init_device_mesh(device.type, (WORLD_SIZE,))
    results = {setup.__name__: train(rank, device, mesh, setup) for setup in SETUPS}
    results["fsdp1"] = patch_a_head_that_fsdp1_wraps_alone(device)
    return {**results, "refusal": step_with_a_tensor_parallel_head(device, mesh)}


@pytest.fixture(scope="module")
def ranks():
    """One pair of processes serves every test, as starting them costs more than all the steps."""
    return on_two_ranks(run_everything)


@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.__name__)
def test_each_rank_has_its_own_loss_and_the_mean_gradient(ranks, setup):
    stock = tiny(SETUPS[setup])
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.1)
    for index in range(STEPS):
        losses = torch.stack([stock(**batch(seed=WORLD_SIZE * index + rank)).loss for rank in range(WORLD_SIZE)])
        losses.mean().backward()
        for results, expected in zip(ranks, losses, strict=True):
            loss, logits, resharded, found = results[setup.__name__][index]
            assert logits is None
            assert resharded == (setup is not with_ddp)
            torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
            assert_same_tensors(found, gradients(stock))
        optimizer.step()
        optimizer.zero_grad()


def test_a_tensor_parallel_head_is_refused_on_every_rank(ranks):
    assert ["weight is a DTensor" in results["refusal"] for results in ranks] == [True, True]


def test_a_head_that_fsdp1_wraps_alone_is_refused_for_that_reason(ranks):
    assert ["FSDP1 has wrapped its head" in results["fsdp1"] for results in ranks] == [True, True]
