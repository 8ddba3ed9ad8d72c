import math

import numpy as np
import pytest
import torch

import tkernels as tk
from tests.support import golden
from tkernels.host.arguments import REALS


@pytest.fixture
def boxes(backend):
    """Two images with two rows and one row of K = 4, and three priors each."""
    return {
        "input": backend.tensor(torch.arange(1.0, 13).view(3, 1, 4)),
        "match_indices": backend.tensor([[1, -1, -2], [-1, 0, -1]]),
        "offsets": backend.tensor([0, 2, 3]),
    }


def weights(backend, **arguments):
    return backend.run(tk.target_assign, **arguments)[1].squeeze(2).tolist()


@golden("target_assign")
def test_agrees_with_paddle(backend, golden):
    negatives = {
        f"negative_{key}": backend.tensor(golden[f"neg_{key}"])
        for key in ("indices", "offsets")
        if f"neg_{key}" in golden
    }
    input, match, offsets = (backend.tensor(golden[key]) for key in ("x", "match", "offsets"))
    out, weight = backend.run(
        tk.target_assign, input, match, offsets, mismatch_value=int(golden["mismatch_value"]), **negatives
    )
    torch.testing.assert_close((out.cpu(), weight.cpu()), (golden["out"], golden["weight"]), rtol=0, atol=0)


def test_negatives_with_k_of_4_set_the_weight_of_exactly_those_priors(backend, boxes):
    negatives = {"negative_indices": backend.tensor([[2], [2], [1]]), "negative_offsets": [0, 2, 3]}
    out, weight = backend.run(tk.target_assign, **boxes, mismatch_value=-1, **negatives)
    assert weight.squeeze(2).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert out.flatten().tolist() == [5, 6, 7, 8] + [-1] * 20


def test_many_negatives_in_one_image_are_shared_among_programs(backend):
    listed = backend.tensor(torch.arange(0, 3000, 2))
    arguments = backend.tensor(torch.ones(1, 1, 1)), backend.tensor(torch.full((2, 3000), -1)), [0, 1, 1]
    _, weight = backend.run(tk.target_assign, *arguments, negative_indices=listed, negative_offsets=[0, 0, 1500])
    assert weight.flatten().nonzero()[:, 0].tolist() == (3000 + listed).tolist()


def test_repeats_are_harmless_even_across_programs(backend):
    """They store the same values twice, which is the one race that the kernels allow themselves."""
    arguments = backend.tensor(torch.ones(1, 1, 4)), backend.tensor([[0, 0, 0]]), np.array([0, 1])
    out, weight = tk.target_assign(*arguments, negative_indices=backend.tensor([1] * 300), negative_offsets=[0, 300])
    assert (out.sum(2).tolist(), weight.sum().item()) == ([[4, 0, 4]], 3)


def test_a_match_past_its_own_images_rows_is_bad(backend, boxes):
    """Row 2 exists, but belongs to the next image."""
    boxes["match_indices"][0, 1] = 2
    message = r"match_indices\[0, 1\] is 2, but a match is below its image's row count, 2"
    with tk.configure(check=True), pytest.raises(IndexError, match=message):
        tk.target_assign(**boxes)
    with backend.stops("a match"):
        weights(backend, **boxes)


@pytest.mark.parametrize("index", [-1, 3])
def test_a_negative_outside_the_priors_stops_the_step(backend, boxes, index):
    with backend.stops("a negative"):
        weights(backend, **boxes, negative_indices=backend.tensor([index]), negative_offsets=[0, 1, 1])


@pytest.mark.parametrize(
    ("offsets", "position"), [([0, 2, 1], 2), ([0, 2, 4], 2), ([0, 2, 2**32 + 3], 2), ([-1, 2, 3], 0)]
)
@pytest.mark.parametrize("name", ["offsets", "negative_offsets"])
def test_bad_offsets_stop_the_step(backend, boxes, name, offsets, position):
    arguments = {
        **boxes,
        "negative_indices": backend.tensor([0, 0, 1]),
        "negative_offsets": [0, 2, 3],
        name: offsets,
    }
    with (
        tk.configure(check=True),
        pytest.raises(ValueError, match=rf"^{name}\[{position}\] is {offsets[position]}"),
    ):
        tk.target_assign(**arguments)
    with backend.stops("offsets"):
        weights(backend, **arguments)


def test_rows_outside_the_offsets_are_padding(backend, boxes):
    padded = {**boxes, "offsets": [0, 2, 2], "match_indices": backend.tensor([[1, -1, -1], [-1, -1, -1]])}
    negatives = {"negative_indices": backend.tensor([-1, 2, -1]), "negative_offsets": [1, 1, 2]}
    assert weights(backend, **padded, **negatives) == [[1, 0, 0], [0, 0, 1]]
    with tk.configure(check=True):
        assert tk.target_assign(**padded, **negatives)[1].sum() == 2


def test_a_batch_without_rows_or_negatives(backend):
    none = backend.tensor([], torch.int32)
    arguments = backend.tensor(torch.empty(0, 1, 2)), backend.tensor([[-1], [-1]]), (0, 0, 0)
    out, weight = backend.run(
        tk.target_assign, *arguments, mismatch_value=0.5, negative_indices=none, negative_offsets=[0, 0, 0]
    )
    assert (out.tolist(), weight.tolist()) == ([[[0.5, 0.5]]] * 2, [[[0]]] * 2)


@pytest.mark.parametrize("dtype", sorted(REALS.members, key=str), ids=str)
def test_any_real_type(backend, dtype):
    fill = True if dtype == torch.bool else 0.1 if dtype.is_floating_point else min(torch.iinfo(dtype).max, 2**63 - 1)
    input = backend.tensor([[[1]], [[0]]]).to(dtype)
    out, _ = backend.run(tk.target_assign, input, backend.tensor([[0, -1, 1]]), [0, 2], mismatch_value=fill)
    assert out.dtype == dtype
    assert out.flatten().tolist() == torch.tensor([1, fill, 0], dtype=dtype).tolist()


def test_there_is_no_gradient(backend, boxes):
    boxes["input"].requires_grad_()
    assert not any(result.requires_grad for result in backend.run(tk.target_assign, **boxes))


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.int32, {"mismatch_value": 0.5}, "mismatch_value must be a whole number"),
        (torch.int32, {"mismatch_value": math.nan}, "mismatch_value must be a whole number"),
        (torch.uint8, {"mismatch_value": -1}, "from 0 to 255 for torch.uint8; got -1"),
        (torch.float16, {"mismatch_value": 1e6}, "mismatch_value must fit input's type"),
        (torch.float32, {"negative_indices": torch.tensor([0])}, "negative_offsets is None"),
    ],
)
def test_bad_options(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        tk.target_assign(torch.zeros(1, 1, 1, dtype=dtype), torch.tensor([[0]]), [0, 1], **options)


def test_the_truths_boxes_and_labels_are_taken_as_they_are(backend):
    boxes = backend.tensor(torch.arange(12.0).view(3, 4))
    truth = tk.GroundTruth.from_lists([boxes[:2], boxes[2:]], [backend.tensor([7, 8]), backend.tensor([9])])
    matches = backend.tensor([[1, -1], [-2, 0]])
    labels, weight = backend.run(tk.target_assign, truth.labels, matches, truth.offsets, mismatch_value=80)
    assert (labels.tolist(), weight.tolist()) == ([[8, 80], [80, 9]], [[1, 0], [0, 1]])
    targets, weight = backend.run(tk.target_assign, truth.boxes, matches, truth.offsets)
    assert targets.tolist() == [[[4, 5, 6, 7], [0] * 4], [[0] * 4, [8, 9, 10, 11]]]
    assert weight.shape == (2, 2, 1)
