"""Two real ranks with uneven slices. They run every scenario in one go, since starting them is the slow part."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tkernels as tk
from tests.ops.cross_entropy.confident import LEADS, assert_every_digit, confident
from tests.ops.cross_entropy.oracle import EVERY_OPTION, assert_close, assert_rivals_torch, exact, labels, normal, step
from tests.ranks import on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]

TOKENS, HIDDEN, CLASSES = 10, 8, 101
BACKENDS = ["triton", "reference"]
SLICED = {"input": 1, "linear_weight": 0, "linear_bias": 0, "weight": 0}


def scenario(linear, cut=70, dtype=torch.float32, **options):
    target = labels((TOKENS,), CLASSES)
    target[:4] = torch.tensor([cut - 1, min(cut, CLASSES - 1), options.get("ignore_index", -100), CLASSES - 1])
    leaves = {"input": 2 * normal(TOKENS, HIDDEN if linear else CLASSES, dtype=dtype)}
    if linear:
        leaves |= {
            "linear_weight": normal(CLASSES, HIDDEN, seed=2, dtype=dtype) / 3,
            "linear_bias": normal(CLASSES, dtype=dtype),
        }
    grad_output = normal(TOKENS, seed=3).exp() if options.get("reduction") == "none" else 2.0
    return cut, leaves, {"target": target, "grad_output": grad_output, **options}


RICH = {"weight": normal(CLASSES).exp(), "ignore_index": 5, **EVERY_OPTION}
# Smoothing with class weights or a cap takes the late schedule.
EARLY = {name: value for name, value in RICH.items() if name != "label_smoothing"}
# Chunks of four tokens, whose tiles differ between the ranks.
BUDGET = {"memory_budget": 2000}
SCENARIOS = {
    **{f"logits, {name}": scenario(False, reduction=name, **RICH) for name in ("mean", "sum", "none")},
    "logits, plain": scenario(False),
    "logits, normalized": scenario(False, normalizer=3.5),
    "logits, a rank without classes": scenario(False, cut=CLASSES, **RICH),
    "linear, late": scenario(True, **RICH),
    "linear, late in tiles": scenario(True, reduction="none", **BUDGET, **RICH),
    "linear, adding": scenario(True, **BUDGET, **EARLY),
    "linear, keeping": scenario(True, reduction="none", logit_scale=30.0),
    "linear, smoothed": scenario(True, dtype=torch.bfloat16, label_smoothing=0.1, **BUDGET),
    "linear, skipping": scenario(True, reduction="sum", skip_ignored=True),
    "linear, float16": scenario(True, dtype=torch.float16, **BUDGET, **EARLY),
    "linear, a rank without classes": scenario(True, cut=CLASSES, label_smoothing=0.1),
}


def is_sliced(name, linear):
    return name in SLICED and not (linear and name == "input")


def sharded_step(rank, device, cut, leaves, options, compiled=False):
    """The results, and each collective with the elements that this rank put into it."""
    linear, (start, stop) = "linear_weight" in leaves, [(0, cut), (cut, CLASSES)][rank]

    def local(given):
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in given.items()}
        return {
            name: x.narrow(SLICED[name], start, stop - start) if is_sliced(name, linear) else x
            for name, x in moved.items()
        }

    # Ranks need not agree on a layout.
    leaves = {**leaves, "input": leaves["input"].T.contiguous().T} if rank else leaves
    function = tk.distributed.linear_cross_entropy if linear else tk.distributed.cross_entropy
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as gathers,
    ):
        results = step(function, local(leaves), class_offset=start, **local(options))
    return (
        results,
        [call.args[0].numel() for call in sums.call_args_list],
        [call.args[1].numel() for call in gathers.call_args_list],
    )


def with_a_label_that_no_rank_owns(name):
    cut, leaves, options = SCENARIOS[name]
    return cut, leaves, {**options, "target": options["target"].index_fill(0, torch.tensor(9), CLASSES)}


def with_nan_in_an_ignored_token(name):
    cut, leaves, options = SCENARIOS[name]
    ignored = options["target"] == options.get("ignore_index", -100)
    return cut, {**leaves, "input": leaves["input"].masked_fill(ignored[:, None], math.nan)}, options


def confident_rows():
    """The labels are on either rank, and the last row's ties with a class of the other."""
    target = torch.tensor([0, 69, 70, 100, 5])
    logits = confident(target, CLASSES, [*LEADS, 20])
    logits[-1, 80] = logits[-1, 5]
    return 70, {"input": logits}, {"target": target, "reduction": "none"}


def run_all(rank, device):
    found = {}
    for backend in BACKENDS:
        with tk.configure(backend=backend, check=False):
            for name, given in SCENARIOS.items():
                found[backend, name] = sharded_step(rank, device, *given)
            found[backend, "confident"] = sharded_step(rank, device, *confident_rows())
            found[backend, "ignored NaN"] = sharded_step(rank, device, *with_nan_in_an_ignored_token("linear, adding"))
            for name in ("logits, none", "linear, keeping"):
                if device.type == "cpu":
                    with pytest.raises(RuntimeError, match="target holds a bad value"):
                        sharded_step(rank, device, *with_a_label_that_no_rank_owns(name))
                with tk.configure(check=True), pytest.raises(IndexError) as refusal:
                    sharded_step(rank, device, *with_a_label_that_no_rank_owns(name))
                found[backend, name, "checked"] = str(refusal.value)
    # Both ranks claim the classes from 0.
    logits, target = normal(2, 3 + rank, device=device), torch.tensor([0, 3], device=device)
    with tk.configure(check=True), pytest.raises(IndexError) as refusal:
        tk.distributed.cross_entropy(logits, target, class_offset=0)
    found["overlap"] = str(refusal.value)
    alone = [dist.new_group([member]) for member in range(2)][rank]
    found["alone"] = tk.distributed.cross_entropy(logits, target * 0, class_offset=0, group=alone)
    return found


def run_compiled(rank, device):
    with tk.configure(backend="triton"):
        return {name: sharded_step(rank, device, *SCENARIOS[name], True) for name in ("logits, mean", "linear, adding")}


@pytest.fixture(scope="module")
def ranks():
    return on_two_ranks(run_all)


def assert_unsharded(name, by_rank):
    _, leaves, options = SCENARIOS[name]
    joined = []
    for leaf, first, second in zip(["loss", *leaves], *(results for results, *_ in by_rank), strict=True):
        if is_sliced(leaf, "linear_weight" in leaves):
            joined.append(torch.cat([first, second], SLICED[leaf]))
        else:
            assert torch.equal(first, second)
            joined.append(first)
    assert_rivals_torch(joined, leaves, **options)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("way", BACKENDS)
def test_the_sharded_loss_and_gradients_equal_the_unsharded_ones(ranks, way, name):
    assert_unsharded(name, [found[way, name] for found in ranks])


@pytest.mark.parametrize("way", BACKENDS)
def test_confident_tokens_keep_their_loss_and_slope(ranks, way):
    _, leaves, options = confident_rows()
    (losses, first), (_, second) = (found[way, "confident"][0] for found in ranks)
    assert_every_digit((losses, torch.cat([first, second], 1)), leaves["input"], options["target"])


@pytest.mark.parametrize("way", BACKENDS)
def test_an_ignored_tokens_hidden_state_reaches_nothing(ranks, way):
    assert_unsharded("linear, adding", [found[way, "ignored NaN"] for found in ranks])


@pytest.mark.parametrize("way", BACKENDS)
def test_ranks_exchange_a_few_numbers_a_row_and_the_inputs_gradient(ranks, way):
    shard_info, stats = 4, 6 if way == "triton" else 4
    for found in ranks:
        assert found[way, "logits, mean"][1:] == ([], [shard_info, stats * TOKENS])
        chunks = [4, 4, 2]
        assert found[way, "linear, late in tiles"][1:] == ([x * HIDDEN for x in chunks], [shard_info, stats * TOKENS])
        assert found[way, "linear, adding"][1:] == (
            [x * HIDDEN for x in chunks],
            [shard_info, *[5 * x for x in chunks]],
        )


@pytest.mark.parametrize("name", ["logits, none", "linear, keeping"])
@pytest.mark.parametrize("way", BACKENDS)
def test_a_label_that_no_rank_owns_is_bad_on_every_rank(ranks, way, name):
    for found in ranks:
        assert found[way, name, "checked"].startswith(f"target[9] is {CLASSES}, but")


def test_slices_that_overlap_stop_every_rank(ranks):
    assert all("must not overlap" in found["overlap"] for found in ranks)


def test_a_group_keeps_its_ranks_apart_from_the_others(ranks):
    for rank, found in enumerate(ranks):
        assert_close([found["alone"]], exact({"input": normal(2, 3 + rank)}, target=torch.tensor([0, 0]))[:1])


def test_both_losses_compile_to_one_graph():
    first, second = on_two_ranks(run_compiled)
    for name in first:
        assert_unsharded(name, [first[name], second[name]])


def test_without_a_process_group_it_says_what_to_call():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tk.distributed.cross_entropy(torch.zeros(1, 2), torch.tensor([0]), class_offset=0)
