"""Make kernel launches known to autograd and to torch.compile.

A registered op costs tens of microseconds a call, which is most of a small loss. So eager code calls the
launches directly, under a bare autograd.Function, and only tracing goes through the dispatcher.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tkernels import _torch
from tkernels._settings import autotune
from tkernels.host.schema import Hollow, Schema
from tkernels.launcher import replay

Outputs = Iterator[list[Tensor]]
Gradients = Sequence[Tensor | None]
# An operator with its operands. It writes only outputs that it allocates, so it may be run again and again.
Call = functools.partial[list[Tensor]]

_observers: list[list[Call]] = []
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Operator:
    """Registers a generator that allocates its outputs, yields them, and then launches what fills them.

    Tracing stops at the yield, so one function gives both the shapes and the values. The schema comes from its
    annotations, which may be nested records, or from `kinds` by name. The first argument that is not None is a tensor.
    """

    # Is given each call before it runs, when `autotune` is on. The tuner is a higher layer, so `tkernels` sets this.
    tuner: ClassVar[Callable[[Call], None]]

    def __init__(
        self,
        steps: Callable[..., Outputs],
        name: str | None = None,
        tags: Sequence[torch.Tag] = (),
        namespace: str = "tkernels",
        **kinds: Any,
    ) -> None:
        self._steps = steps
        self.name = name or steps.__name__
        self.schema = Schema(steps, kinds)
        self.registered = torch.library.custom_op(
            f"{namespace}::{self.name}",
            lambda *flat: self.run(*self.schema.operands.spread(self.schema.regroup(flat))),
            mutates_args=(),
            schema=self.schema.text,
            tags=tags,
        )
        self.registered.register_fake(lambda *flat: next(steps(*self.schema.regroup(flat))))

    def __call__(self, *arguments: Any) -> list[Tensor]:
        operands = self.schema.operands.spread(arguments)
        if needs_dispatcher(operands):
            outputs: list[Tensor] = self.registered(*self.schema.flatten(arguments))
            return outputs
        return self.run(*operands)

    def run(self, *operands: Any) -> list[Tensor]:
        self._offer(operands)
        return replay.call(self.compute, operands)

    def may_bypass(self, *arguments: Any) -> bool:
        """Whether the caller may do this call's work in place. That cannot be repeated, so a tuner gets the call."""
        operands = self.schema.operands.spread(arguments)
        if needs_dispatcher(operands):
            return False
        self._offer(operands)
        return True

    def compute(self, *operands: Any) -> list[Tensor]:
        # Unpacking asks for a second item, which runs the generator to its end.
        (outputs,) = self._steps(*self.schema.operands.gather(operands))
        return outputs

    def _offer(self, operands: Sequence[Any]) -> None:
        for calls in _observers:
            calls.append(functools.partial(self._repeat, *operands))
        # Ranks that repeated a collective unequally often would hang.
        if autotune() and not any(getattr(value, "group", None) for value in operands):
            Operator.tuner(functools.partial(self._repeat, *operands))

    @torch.no_grad()
    def _repeat(self, *operands: Any) -> list[Tensor]:
        """A repeated call is outside its autograd.Function, with operands that may still require a gradient."""
        return self.compute(*operands)


class Differentiable:
    """Gives the first output of `forward` a gradient.

    `save(outputs, *arguments)` returns a tuple or a record with all that the gradient needs.
    `gradients(grad_output, saved)` returns those of the leading tensors among the arguments.
    `with_graph` does the same under create_graph=True, or returns None if it cannot.

    With several `values`, that many outputs get one. `grad_output` is then a tuple, with None for a value not used.
    """

    def __init__(
        self,
        forward: Operator,
        save: Callable[..., tuple[Any, ...]],
        gradients: Callable[[Any, Any], Gradients],
        with_graph: Callable[[Any, Any], Gradients | None] = lambda grad_output, saved: None,
        values: int = 1,
    ) -> None:
        def remember(ctx: Any, outputs: list[Tensor], arguments: Sequence[Any]) -> None:
            tensors: list[Tensor] = []
            ctx.hollow = Hollow.of(save(outputs, *arguments), tensors)
            # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
            copies = any(ctx.needs_input_grad)
            ctx.save_for_backward(*[x.clone() if copies and x.is_inference() else x for x in tensors])

        def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
            grad_output = grad_outputs[:values] if values > 1 else grad_outputs[0]
            saved = ctx.hollow.filled(iter(ctx.saved_tensors))
            leading = (with_graph if torch.is_grad_enabled() else gradients)(grad_output, saved)
            # once_differentiable would let a gradient penalty through with its second derivative missing.
            if leading is None:
                raise RuntimeError(
                    f"the kernels of {forward.name} have no double backward; for create_graph=True, "
                    "compute it, unsharded, under tkernels.configure(backend='reference')"
                )
            # torch takes an empty list of axes for a list of tensors, and wants a list of gradients back.
            return (*leading, *[[] if need == [] else None for need in ctx.needs_input_grad[len(leading) :]])

        def first_output(ctx: Any, *operands: Any) -> Tensor:
            outputs = forward.run(*operands)
            remember(ctx, outputs, forward.schema.operands.gather(operands))
            return outputs[0]

        def all_outputs(ctx: Any, *operands: Any) -> tuple[Tensor, ...]:
            outputs = forward.run(*operands)
            remember(ctx, outputs, forward.schema.operands.gather(operands))
            ctx.mark_non_differentiable(*outputs[values:])
            ctx.set_materialize_grads(False)
            return tuple(outputs)

        def with_backward(run: Callable[..., Any]) -> Callable[..., Any]:
            methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
            return _torch.bare_apply(type(forward.name.title().replace("_", ""), (torch.autograd.Function,), methods))

        def traced_setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
            ctx.mark_non_differentiable(*output[values:])
            ctx.set_materialize_grads(False)
            remember(ctx, output, forward.schema.regroup(inputs))

        self._forward = forward
        self._first_output = with_backward(first_output)
        self._all_outputs = with_backward(all_outputs)
        forward.registered.register_autograd(
            lambda ctx, grads: backward(ctx, *grads[:values]), setup_context=traced_setup
        )

    def __call__(self, *arguments: Any) -> Tensor:
        operands = self._forward.schema.operands.spread(arguments)
        return self._forward(*arguments)[0] if needs_dispatcher(operands) else self._first_output(*operands)

    def outputs(self, *arguments: Any) -> Sequence[Tensor]:
        """The call, with all its outputs. Those after the values have no gradient."""
        operands = self._forward.schema.operands.spread(arguments)
        return self._forward(*arguments) if needs_dispatcher(operands) else self._all_outputs(*operands)


@contextmanager
def operator_calls() -> Iterator[list[Call]]:
    """Collect the operator calls that the block makes."""
    _observers.append([])
    try:
        yield _observers[-1]
    finally:
        _observers.pop()


def needs_dispatcher(operands: Sequence[Any]) -> bool:
    """A kernel sees only memory. The dispatcher unwraps subclasses, and makes lazy negations and zeros real."""
    if torch.compiler.is_compiling():
        return True
    if _torch.in_functorch():
        raise RuntimeError(
            "torch.func cannot transform the kernels, or a chunked or sharded loss. Under "
            "tkernels.configure(backend='reference') it can transform the others, such as cross_entropy of whole logits"
        )
    for value in operands:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN_TENSORS or value.is_neg() or _torch.is_lazy_zero(value)
        ):
            return True
    return False


def is_transformed(*values: object) -> bool:
    """Whether torch is tracing or transforming a computation on these, and so must see it as plain, pure ops."""
    if torch.compiler.is_compiling() or _torch.in_functorch() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    tensors = [value for value in values if isinstance(value, Tensor)]
    return any(_torch.is_legacy_batched(x) or forward_ad.unpack_dual(x).tangent is not None for x in tensors)
