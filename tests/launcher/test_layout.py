import torch
from hypothesis import given
from hypothesis import strategies as st

from tkernels.launcher.layout import as_matrix, flatten


def offsets(iteration_space):
    coordinates = torch.unravel_index(torch.arange(iteration_space.total), iteration_space.sizes)
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, iteration_space.strides[0], strict=True))


def test_dense_tensors_in_one_order_become_one_axis():
    tensor = torch.empty(2, 3, 1, 5).contiguous(memory_format=torch.channels_last)
    iteration_space, (same, scalar, absent) = flatten(tensor, torch.empty_like(tensor), torch.empty(()), None)
    assert (iteration_space.sizes, same[1:], scalar[1:], absent) == ((30,), (1,), (), None)


def test_a_dense_tensor_stays_flat_beside_a_broadcast_one():
    iteration_space, (dense, column) = flatten(torch.empty(81, 101), torch.empty(81, 101), torch.empty(101))
    assert (iteration_space.sizes, dense[1:], column[1:]) == ((81, 101), (1,), (0, 1))


def test_axes_merge_only_where_every_tensor_allows():
    iteration_space, (sliced, column) = flatten(torch.empty(2, 3, 4), torch.empty(2, 3, 5)[..., :4], torch.empty(4))
    assert (iteration_space.sizes, sliced[1:], column[1:]) == ((6, 4), (5, 1), (0, 1))


@given(st.data())
def test_the_vector_promised_to_the_compiler_is_aligned_and_contiguous(data):
    for _ in range(20):
        shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 12, 66]), min_size=1, max_size=3))
        padding = data.draw(st.sampled_from([0, 0, 1, 2, 4]))
        tensor = torch.empty([size + padding for size in shape], dtype=torch.float16)[tuple(map(slice, shape))]
        tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
        matrix, _ = as_matrix(tensor, tuple(data.draw(st.sets(st.integers(0, len(shape) - 1)))))
        grid = offsets(matrix.rows)[:, None] + offsets(matrix.columns)
        storage = torch.arange(tensor.untyped_storage().nbytes() // 2)
        assert grid.flatten().sort()[0].equal(storage.as_strided(tensor.shape, tensor.stride()).flatten().sort()[0])
        if matrix.access == "peeled":
            assert grid.diff(dim=1).eq(1).all()
            continue
        width = matrix.vector
        vectors = (grid.T if matrix.access == "column_major" else grid).unflatten(1, (-1, width))
        assert (vectors[..., 0] % width == 0).all()
        assert vectors.diff(dim=2).eq(1).all()
