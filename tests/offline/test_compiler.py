import pytest
import torch
import triton
import triton.language as tl

from tests.offline.toys import launch, launch_copy
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import TARGETS, compile_launch


@triton.jit
def upcast_argument(out, count):
    tl.store(out, count.to(tl.int64))


@triton.jit
def normalise(values, BLOCK: tl.constexpr):
    held = tl.load(values + tl.arange(0, BLOCK))
    tl.store(values + tl.arange(0, BLOCK), held / tl.sum(held))


def compiled(target, launcher, *args, **kwargs):
    with recording() as launches:
        launcher(*args, **kwargs)
    return compile_launch(launches[0], target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_access_widths_show_what_an_odd_size_costs(target):
    memory = torch.empty(2048, dtype=torch.bfloat16)
    even, odd = (compiled(target, launch_copy, memory, memory, count=count, block=2048) for count in (2048, 2047))
    assert (set(even.loads), set(even.stores)) == ({128}, {128})
    assert (set(odd.loads), set(odd.stores)) == ({16}, {16})
    assert (even.spill_bytes, even.shared_bytes) == (0, 0)
    assert 0 < even.registers < 64


def test_spills_and_shared_memory_show():
    binary = compiled("sm_90", launch, normalise, num_warps=16, values=torch.empty(1), BLOCK=2**16)
    assert binary.spill_bytes > 0
    assert binary.shared_bytes > 0


def test_what_interprets_may_still_fail_to_compile():
    out = torch.zeros(1)
    launch(upcast_argument, out=out, count=1)
    assert out == 1
    with pytest.raises(triton.CompilationError):
        compiled("sm_90", launch, upcast_argument, out=out, count=1)


def test_a_program_too_large_for_its_target_is_refused():
    with pytest.raises(ValueError, match="needs 2048 threads"):
        compiled("gfx942", launch_copy, torch.empty(16), torch.empty(16), num_warps=32)
