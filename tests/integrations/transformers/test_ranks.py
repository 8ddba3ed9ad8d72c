"""A patched model on two real ranks, against the stock model on one."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tkernels as tk
from tests.integrations.transformers.support import (
    VOCABULARY,
    assert_same_tensors,
    batch,
    gradients,
    own_loss,
    stock_stats,
    tiny,
)
from tests.ranks import WORLD_SIZE, on_ranks, on_two_ranks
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


def split_by_torch(model, mesh):
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))


def split_by_transformers(model, mesh):
    """As `from_pretrained` does with a `tp_plan`."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    style = ALL_PARALLEL_STYLES["colwise_gather_output"]
    for name in ("weight", "bias"):
        style.shard_param(model.lm_head, name, mesh)
    style.install_forward(model.lm_head, mesh)


def sharded_head(model, mesh):
    shard(model, mesh, model.lm_head)


def rounding_head(model, mesh):
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    shard(model, mesh)


def split_and_sharded(model, mesh):
    split_by_torch(model, mesh["tp"])
    shard(model, mesh["dp"], model.lm_head)


# How the model is spread, the statistics that make up the loss, and whether the ranks share one batch.
OWN_LOSSES = [
    (split_by_torch, (), True),
    (split_by_torch, ("log_prob", "entropy"), True),
    (split_by_transformers, (), True),
    (split_by_transformers, ("entropy", "argmax"), True),
    (sharded_head, ("log_prob",), False),
    (sharded_head, ("entropy",), False),
    (rounding_head, ("log_prob",), False),
]


def with_an_even_vocabulary():
    """transformers cannot gather the logits of uneven shards."""
    return tiny("phi", vocab_size=VOCABULARY + 1)


def own_step(spread, mesh, stats, arguments):
    """With statistics, the loss is made of them alone, so that only they can have the weight gathered."""
    model = with_an_even_vocabulary().to(arguments["labels"].device)
    spread(model, mesh)
    output = tk.patch(model, stats=stats)(**arguments)
    loss = own_loss(output.token_stats) if stats else output.loss
    loss.backward()
    assert output.logits is None
    with torch.no_grad():
        evaluation = model.eval()(**arguments)
    found = {name: whole(value) for name, value in gradients(model).items()}
    return loss.detach(), found, evaluation.logits * 1, evaluation.get("token_stats")


def refusal_of_a_step(model, device):
    try:
        tk.patch(model.to(device))(**batch(device))
    except ValueError as error:
        return str(error)


def refusals(device, mesh):
    by_rows, with_a_later_bias = tiny(), tiny("bart")
    parallelize_module(by_rows.lm_head, mesh, RowwiseParallel(input_layouts=Replicate()))
    split_by_torch(with_a_later_bias, mesh)
    return [refusal_of_a_step(model, device) for model in (by_rows, with_a_later_bias)]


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
    for spread, stats, shares_batch in OWN_LOSSES:
        arguments = batch(device, seed=0 if shares_batch else rank)
        results[spread.__name__, stats] = own_step(spread, mesh, stats, arguments)
    return {**results, "refusals": refusals(device, mesh)}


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


def wanted_stats(logits, names, seed):
    every = stock_stats(logits, batch(seed=seed)["labels"])
    return tk.TokenStats(**{name: getattr(every, name) for name in names})


def assert_as_in_one_process(steps, stats, seeds):
    stock = with_an_even_vocabulary()
    losses = []
    for (loss, _, logits, token_stats), seed in zip(steps, seeds, strict=True):
        output = stock(**batch(seed=seed))
        losses.append(own_loss(wanted_stats(output.logits, stats, seed)) if stats else output.loss)
        torch.testing.assert_close(loss, losses[-1])
        # An evaluation's statistics are those of the logits that it returns, which FSDP2 may have rounded.
        torch.testing.assert_close(logits, output.logits.to(logits.dtype))
        torch.testing.assert_close(token_stats, wanted_stats(logits.float(), stats, seed) if stats else None)
    torch.stack(losses).mean().backward()
    for _, found, *_ in steps:
        assert_same_tensors(found, gradients(stock))


@pytest.mark.parametrize(("spread", "stats", "shares_batch"), OWN_LOSSES)
def test_a_tensor_parallel_head_and_a_loss_of_statistics(ranks, spread, stats, shares_batch):
    steps = [results[spread.__name__, stats] for results in ranks]
    assert_as_in_one_process(steps, stats, [0, 0] if shares_batch else [0, 1])


def run_split_and_sharded(rank, device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    return [own_step(split_and_sharded, mesh, stats, batch(device, seed=rank // 2)) for stats in ((), ("log_prob",))]


@pytest.mark.exhaustive
def test_a_tensor_parallel_head_under_fsdp2():
    plain, own = zip(*on_ranks(4, run_split_and_sharded), strict=True)
    assert_as_in_one_process(plain, (), [0, 0, 1, 1])
    assert_as_in_one_process(own, ("log_prob",), [0, 0, 1, 1])


def test_a_head_that_is_split_in_another_way_is_refused_on_every_rank(ranks):
    for results in ranks:
        by_rows, with_a_later_bias = results["refusals"]
        assert "got (Shard(dim=1),)" in by_rows
        assert "adds a bias after a head that is tensor-parallel" in with_a_later_bias


def test_a_head_that_fsdp1_wraps_alone_is_refused_for_that_reason(ranks):
    assert ["FSDP1 has wrapped its head" in results["fsdp1"] for results in ranks] == [True, True]
