"""Each private name of torch that tkernels uses still does what it is used for."""

import ast
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.support import ROOT
from tkernels import _torch

pytestmark = pytest.mark.versions


def test_no_other_module_uses_one():
    private = re.compile(r"\b(torch|dist|forward_ad)(?!\.ops\.)(\.\w+)*\._(?!_)")
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "tkernels").rglob("*.py")
        if path.name != "_torch.py"
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom) and private.search(ast.unparse(node))
    ]
    assert found == []


def test_assert_async():
    _torch.assert_async(torch.tensor(True), "unsaid")
    with pytest.raises(RuntimeError, match="said"):
        _torch.assert_async(torch.tensor(False), "said")


@pytest.mark.slow
def test_check_in_graph():
    def counted(mask):
        rows = mask.nonzero()
        _torch.check_in_graph(rows.shape[0] == 1)
        return rows

    compiled = torch.compile(counted, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([False, True])).tolist() == [[1]]
    with pytest.raises(RuntimeError):
        compiled(torch.tensor([True, True]))


@pytest.mark.slow
def test_disable_compiler():
    def inside(x):
        return x + torch.compiler.is_compiling()

    disabled = _torch.disable_compiler(inside)
    both = torch.compile(lambda x: (inside(x), disabled(x)), backend="eager")(torch.tensor(0))
    assert [x.item() for x in both] == [1, 0]


def test_bare_apply():
    class Doubling(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    leaf = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_torch.bare_apply(Doubling)(leaf), leaf)[0].item() == 2


def test_in_functorch():
    assert not _torch.in_functorch()
    assert torch.func.vmap(lambda x: x + _torch.in_functorch())(torch.zeros(1)).item() == 1


def test_a_dispatch_mode_and_in_dispatch_mode():
    class Zeroing(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs).zero_()

    assert not _torch.in_dispatch_mode()
    with Zeroing():
        ones, inside = torch.ones(1), _torch.in_dispatch_mode()
    assert (ones.item(), inside) == (0, True)


def test_is_lazy_zero():
    assert [_torch.is_lazy_zero(x) for x in (torch._efficientzerotensor(2), torch.zeros(2))] == [True, False]


def test_is_legacy_batched():
    leaf, seen = torch.ones(2, requires_grad=True), []
    value = 2 * leaf
    value.register_hook(lambda grad: seen.append(_torch.is_legacy_batched(grad)))
    torch.autograd.grad(value, leaf, torch.ones(2), retain_graph=True)
    torch.autograd.grad(value, leaf, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert _torch.process_group(dist.group.WORLD.group_name) is dist.group.WORLD
    finally:
        dist.destroy_process_group()


def test_gpu_sleep():
    with mock.patch.object(torch.cuda, "_sleep") as sleep:
        _torch.gpu_sleep(torch.cuda, 7)
    sleep.assert_called_once_with(7)


def test_the_tree_functions():
    doubled = _torch.tree_map_only(int, lambda x: 2 * x, {"a": (1, "b"), "c": [2]})
    assert _torch.tree_leaves(doubled) == [2, "b", 4]


def test_register_pytree_node():
    class Box:
        def __init__(self, value):
            self.value = value

    _torch.register_pytree_node(Box, lambda box: ([box.value], None), lambda values, _: Box(*values))
    assert _torch.tree_leaves(Box(3)) == [3]


def test_data_parallel_copies_a_module_by_the_method_named_replicate():
    linear = torch.nn.Linear(1, 1)
    assert vars(getattr(linear, _torch.REPLICATE)())["in_features"] == 1
    assert _torch.REPLICATE in torch.nn.parallel.replicate.__code__.co_names


def test_tables_of():
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.first = linear.second = torch.nn.ReLU()
    linear.register_buffer("absent", None)
    tables = _torch.tables_of(linear)
    assert [list(table) for table in tables] == [["first", "second"], ["weight", "bias"], ["absent"]]
    tables.buffers["absent"] = linear.weight.detach()
    assert linear.absent is not None


def test_bare_copy():
    linear = torch.nn.Linear(1, 1).eval()
    linear.child = torch.nn.ReLU()
    linear.register_forward_hook(lambda *_: "hooked")
    with mock.patch.object(torch, "compile", return_value=lambda *_: "compiled"):
        linear.compile()
    twin = _torch.bare_copy(linear)
    assert torch.equal(twin(torch.ones(1)), linear.forward(torch.ones(1)))
    assert (twin.training, list(twin.children())) == (True, [])
    twin.bias = None
    assert linear.bias is not None


@pytest.mark.slow
def test_uncompiled():
    linear = torch.nn.Linear(1, 1)
    assert _torch.uncompiled(torch.compile(linear, backend="eager")) is _torch.uncompiled(linear) is linear


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_has_backward_hooks(register):
    module = torch.nn.ReLU()
    with getattr(module, register)(print):
        assert _torch.has_backward_hooks(module)
    assert not _torch.has_backward_hooks(module)


def test_forward_hooks_and_pre_hooks():
    module = torch.nn.ReLU()
    module.register_forward_hook(min)
    module.register_forward_hook(max, prepend=True)
    assert _torch.forward_hooks(module) == [max, min]
    module.register_forward_pre_hook(lambda *_: pytest.fail("the hook is still there"))
    _torch.forward_pre_hooks(module).clear()
    module._forward_hooks.clear()
    module(torch.ones(1))


def test_pack_hook():
    assert _torch.pack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert _torch.pack_hook() is torch.clone
        assert _torch.running_checkpoint() is None


def test_running_checkpoint():
    seen = []

    def part(x):
        seen.append(_torch.running_checkpoint())
        return x.sin()

    checkpoint(part, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    forward, again = seen
    assert (forward.notes is again.notes, forward.recomputation, again.recomputation is None) == (True, None, False)


def test_a_checkpoint_that_cannot_be_followed_warns():
    def pack(tensor):
        return tensor

    pack.__module__ = "torch.utils.checkpoint"
    with torch.autograd.graph.saved_tensors_hooks(pack, pack), pytest.warns(UserWarning, match="cannot follow"):
        assert _torch.running_checkpoint() is None
