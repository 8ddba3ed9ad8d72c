import pytest
import torch
import triton
import triton.language as tl

from tests.offline.toys import launch, launch_copy
from tkernels.offline.accesses import OutOfBoundsError
from tkernels.offline.meter import Event, Meter


@triton.jit
def count_programs(counter, PEEK: tl.constexpr):
    tl.atomic_add(counter, tl.load(counter) if PEEK else 1)


def test_counts_active_lanes_and_distinct_bytes():
    source, destination = torch.zeros(16), torch.zeros(48, dtype=torch.float16)
    with Meter() as meter:
        launch_copy(source, destination, programs=3, count=10, read_step=0)
    assert meter.events == [Event("copy", True, read=120, written=60, distinct=100)]
    assert (meter.races, meter.syncs, meter.peak_bytes) == ([], 0, 0)


def test_a_wild_store_raises_before_it_happens():
    memory = torch.zeros(32)
    with (
        Meter(),
        pytest.raises(OutOfBoundsError, match=r"store from destination\+0 bytes to destination\+63 bytes"),
    ):
        launch_copy(torch.ones(16), memory[:15])
    assert not memory.any()


def test_an_offset_that_wraps_in_32_bits_is_out_of_bounds():
    source = torch.empty(2**31 + 64, dtype=torch.int8)
    with Meter(), pytest.raises(OutOfBoundsError, match=r"program \(2, 0, 0\): load"):
        launch_copy(source, torch.empty(48, dtype=torch.int8), programs=3, read_step=2**30 + 16)


def test_two_programs_that_store_to_one_byte_race():
    with Meter() as meter:
        launch_copy(torch.zeros(32), torch.zeros(32), programs=2, write_step=15)
    assert meter.races == ["copy: destination+60 bytes is stored, and two programs touch it"]


@pytest.mark.parametrize(("shift", "races"), [(0, 0), (1, 1)])
def test_reading_what_another_program_stores_is_a_race(shift, races):
    memory = torch.zeros(33)
    with Meter() as meter:
        launch_copy(memory[shift:], memory, programs=2)
    assert len(meter.races) == races


@pytest.mark.parametrize("peek", [False, True])
def test_atomics_race_only_with_plain_accesses(peek):
    counter = torch.zeros(1, dtype=torch.int32)
    with Meter() as meter:
        launch(count_programs, 3, counter=counter, PEEK=peek)
    assert bool(meter.races) == peek
    assert meter.events[0].written == 12


def test_torch_ops_are_modelled_and_views_are_free():
    x, index = torch.zeros(10, 10), torch.tensor([[1]])
    with Meter() as meter:
        x.T.add(x[0].expand(10, 10)).gather(0, index)
    assert meter.events == [Event("add", False, 440, 400, 840), Event("gather", False, 12, 4, 16)]


def test_host_syncs():
    x, index = torch.ones(4), torch.tensor([0])
    with Meter() as meter:
        x[index]
        assert meter.syncs == 0
        x.sum().item(), x.nonzero(), x[x > 0]
    assert meter.syncs == 3


def test_peak_allocation_follows_frees_and_fresh_memory_is_poisoned():
    with Meter() as meter:
        torch.empty(100)
        kept, _ = torch.empty(75), torch.empty(75)
    assert meter.peak_bytes == 600
    assert kept.isnan().all()
