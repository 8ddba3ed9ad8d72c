"""LMHead on four real ranks, against torch's loss in one process with the whole batch."""

import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import tkernels as tk
from tests.lm_head.support import CLASSES, HIDDEN, OPTIONS, batch, stock_loss
from tests.ranks import on_ranks
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.versions, pytest.mark.xdist_group("lm_head ranks")]

RANKS, STEPS = 4, 2


class Model(nn.Module):
    def __init__(self, classes=CLASSES, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(HIDDEN, HIDDEN)
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = tk.nn.LMHead(HIDDEN, classes, bias=True, **options)

    def forward(self, features, *args, **kwargs):
        return self.head(self.norm(self.body(features)), *args, **kwargs)


class Setup(NamedTuple):
    """`units` are what FSDP2 shards below the root. `plan` is for a tensor-parallel group of `tp_size` ranks."""

    tp_size: int = 1
    plan: dict | None = None
    units: tuple | None = None
    options: dict = OPTIONS
    classes: int = CLASSES
    backend: str = "reference"

    @property
    def dp_size(self):
        return RANKS // self.tp_size


COLWISE = {"head": ColwiseParallel()}
SEQUENCE = {
    "norm": SequenceParallel(use_local_output=True),
    "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
}
SETUPS = {
    "FSDP2, the head alone": Setup(units=(["head"],)),
    "FSDP2, the head with the norm": Setup(units=(["norm", "head"],), options={}),
    "FSDP2, the head in the root": Setup(units=()),
    "TP": Setup(4, COLWISE),
    "TP that gathers the logits": Setup(4, {"head": ColwiseParallel(output_layouts=Replicate())}, options={}),
    "TP with a rank that has no class": Setup(4, COLWISE, options={}, classes=5),
    "TP after sequence parallelism": Setup(2, SEQUENCE, units=()),
    "both": Setup(2, COLWISE, units=(["head"],)),
    "both, on the kernels": Setup(2, COLWISE, units=(["head"],), options={}, backend="triton"),
}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def batches(setup, step):
    return [batch(setup.dp_size * step + rank, classes=setup.classes) for rank in range(setup.dp_size)]


def count_of(parts):
    return sum((target != -100).sum() for _, target, _ in parts)


def split_the_sequence(mesh):
    def hook(module, args, output):
        return DTensor.from_local(output, mesh, [Replicate()]).redistribute(placements=[Shard(1)])

    return hook


def train(setup, mesh, device):
    model = Model(setup.classes, stats=["argmax"], **setup.options).to(device)
    if setup.plan is SEQUENCE:
        model.body.register_forward_hook(split_the_sequence(mesh["tp"]))
    if setup.plan is not None:
        parallelize_module(model, mesh["tp"], setup.plan)
    if setup.units is not None:
        for names in setup.units:
            fully_shard([getattr(model, name) for name in names], mesh=mesh["dp"], reshard_after_forward=True)
        fully_shard(model, mesh=mesh["dp"], reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    steps = []
    for step in range(STEPS):
        parts = batches(setup, step)
        features, target, token_weight = (tensor.to(device) for tensor in parts[mesh["dp"].get_local_rank()])
        # FSDP2 averages the gradients of its ranks.
        normalizer = count_of(parts).to(device) / setup.dp_size
        loss, stats = model(features, target, normalizer=normalizer, token_weight=token_weight)
        loss.backward()
        steps.append((loss.detach(), stats.argmax, [whole(parameter.grad) for parameter in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def scaled_by_a_count_that_bfloat16_cannot_hold(mesh, device):
    head = tk.nn.LMHead(HIDDEN, CLASSES).to(device)
    fully_shard(head, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    hidden, target, _ = batch(device=device)
    with torch.no_grad():
        return [head(hidden, target, normalizer=torch.tensor(count, device=device)) for count in (1.0, 257.0)]


def manuals_batch(seed):
    torch.manual_seed(seed)
    tokens, target = torch.randint(1000, (2, 3, 5))
    target[0, : seed + 1] = -100
    return tokens, target


def follow_the_manual(rank, device):
    """Each block gets the names that its comments ask for."""
    fsdp2, both, by_hand = re.findall(r"```py\n(.*?)```", (ROOT / "docs/distributed.md").read_text("utf-8"), re.DOTALL)
    page, results = {"device": device}, []
    for code, seed in ((fsdp2, rank), (both, rank // 2)):
        page["tokens"], page["target"] = (tensor.to(device) for tensor in manuals_batch(seed))
        torch.manual_seed(0)
        exec(code, page)
        results.append([(whole(value.detach()), whole(value.grad)) for value in page["model"].parameters()])
    (embedding, _), (weight, _) = results[0]
    tokens, target = manuals_batch(0)
    exec(by_hand, page := page | {"hidden": embedding[tokens], "weight": weight, "labels": target.to(device)})
    return *results, page["loss"]


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def refusals(mesh, device):
    features, target, _ = batch(device=device)
    in_the_root = fully_shard(Model().to(device), mesh=mesh)
    by_rows = parallelize_module(Model().to(device), mesh, {"head": RowwiseParallel(input_layouts=Replicate())})
    return {
        "outside its unit": refusal(lambda: in_the_root.head(features, target)),
        "by rows": refusal(lambda: by_rows(features, target)),
        "from_linear": refusal(lambda: tk.nn.LMHead.from_linear(by_rows.head)),
    }


def run_everything(rank, device):
    shapes = {size: (RANKS // size, size) for size in (1, 2, 4)}
    meshes = {size: init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp")) for size, shape in shapes.items()}
    results = {}
    for name, setup in SETUPS.items():
        with tk.configure(backend=setup.backend):
            results[name] = train(setup, meshes[setup.tp_size], device)
    split = parallelize_module(Model().to(device), meshes[4]["tp"], SETUPS["TP that gathers the logits"].plan)
    results["logits"] = split(batch(device=device)[0]).detach() * 1
    results["manual"] = follow_the_manual(rank, device)
    results["bfloat16"] = scaled_by_a_count_that_bfloat16_cannot_hold(meshes[1]["dp"], device)
    return results | refusals(meshes[1]["dp"], device)


@pytest.fixture(scope="module")
def ranks():
    """One group of processes serves every test, as starting them costs more than all the steps."""
    return on_ranks(RANKS, run_everything)


@pytest.mark.parametrize("name", SETUPS)
def test_the_loss_and_every_gradient_are_those_of_the_whole_batch(ranks, name):
    setup = SETUPS[name]
    model = Model(setup.classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        parts = batches(setup, step)
        features, target, token_weight = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        logits = model(features)
        expected = stock_loss(logits, target, token_weight, **setup.options) / count_of(parts)
        expected.backward()
        losses, argmaxes, gradients = zip(*(results[name][step] for results in ranks), strict=True)
        torch.testing.assert_close(torch.stack(losses).mean(), expected)
        assert torch.equal(torch.cat(argmaxes[:: setup.tp_size]), logits.argmax(-1).masked_fill(target == -100, -1))
        for of_one_rank in gradients:
            torch.testing.assert_close(of_one_rank, [parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()


def test_the_recipes_of_the_manual(ranks):
    for results in ranks:
        *sharded, by_hand = results["manual"]
        for found, batches_in_all in zip(sharded, (4, 2), strict=True):
            embedding, weight = (value.requires_grad_() for value, _ in found)
            tokens, target = (torch.cat(x) for x in zip(*map(manuals_batch, range(batches_in_all)), strict=True))
            loss = F.cross_entropy((embedding[tokens] @ weight.T).mT, target, label_smoothing=0.1)
            torch.testing.assert_close([grad for _, grad in found], torch.autograd.grad(loss, [embedding, weight]))
        tokens, target = manuals_batch(0)
        torch.testing.assert_close(by_hand, F.cross_entropy((embedding[tokens] @ weight.T).mT, target))


def test_without_a_target_a_split_head_gives_the_logits(ranks):
    for results in ranks:
        torch.testing.assert_close(results["logits"], Model()(batch()[0]))


def test_mixed_precision_does_not_round_the_normalizer(ranks):
    for results in ranks:
        total, scaled = results["bfloat16"]
        torch.testing.assert_close(scaled, total / 257)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outside its unit", "inside the forward of the module that was given to fully_shard"),
        ("by rows", "got (Shard(dim=1),)"),
        ("from_linear", "before the head is sharded"),
    ],
)
def test_what_would_be_wrong_is_refused_on_every_rank(ranks, name, message):
    for results in ranks:
        assert message in results[name]
