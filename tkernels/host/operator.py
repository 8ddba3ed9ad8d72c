"""Make kernel launches known to autograd and to torch.compile.

A registered op costs tens of microseconds a call, which is most of a small loss. So eager code calls the
launches directly, under a bare autograd.Function, and only tracing goes through the dispatcher.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor

from tkernels._settings import HAS_TRITON, autotune
from tkernels.host.schema import Schema
from tkernels.launcher.layout import Number

Outputs = Iterator[list[Tensor]]
Saved = tuple[Sequence[Number | None], Any]
# An operator with its arguments. It writes only outputs that it allocates, so it may be run again and again.
Call = functools.partial[list[Tensor]]

observers: list[deque[Call]] = []
_applied: ContextVar[list[Any] | None] = ContextVar("applied", default=None)
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Operator:
    """Registers a generator that allocates its outputs, yields them, and then launches what fills them.

    Tracing stops at the yield, so one function gives both the shapes and the values. The schema comes from its
    annotations, or from `kinds` by parameter. The first argument that is not None is a tensor.
    """

    # Is given each call before it runs, when `autotune` is on. The tuner is a higher layer, so `tkernels` sets this.
    tuner: ClassVar[Callable[[Call], None]]

    def __init__(
        self, steps: Callable[..., Outputs], name: str | None = None, tags: Sequence[torch.Tag] = (), **kinds: Any
    ) -> None:
        self._steps, self.name = steps, name or steps.__name__
        self.schema = Schema(steps, kinds)
        self.registered = torch.library.custom_op(
            f"tkernels::{self.name}",
            lambda *flat: self.run(*self.schema.regroup(flat)),
            mutates_args=(),
            schema=self.schema.text,
            tags=tags,
        )
        self.registered.register_fake(lambda *flat: next(steps(*self.schema.regroup(flat))))

    def __call__(self, *arguments: Any) -> list[Tensor]:
        if needs_dispatcher(arguments):
            outputs: list[Tensor] = self.registered(*self.schema.flatten(arguments))
            return outputs
        return self.run(*arguments)

    def run(self, *arguments: Any) -> list[Tensor]:
        self.prepare(*arguments)
        return _replay()(self.compute, arguments)

    def prepare(self, *arguments: Any) -> None:
        """Offer the call for tuning. Code that does the same work in place, and so cannot be repeated, calls this."""
        for calls in observers:
            calls.append(functools.partial(self._repeat, *arguments))
        # Ranks that repeated a collective unequally often would hang.
        if autotune() and not any(getattr(value, "group", None) for value in arguments):
            Operator.tuner(functools.partial(self._repeat, *arguments))

    def compute(self, *arguments: Any) -> list[Tensor]:
        # Unpacking asks for a second item, which runs the generator to its end.
        (outputs,) = self._steps(*arguments)
        return outputs

    @torch.no_grad()
    def _repeat(self, *arguments: Any) -> list[Tensor]:
        """A repeated call is outside its autograd.Function, with arguments that may still require a gradient."""
        return self.compute(*arguments)


@functools.cache
def _replay() -> Callable[[Callable[..., list[Tensor]], Sequence[Any]], list[Tensor]]:
    if not HAS_TRITON:
        return lambda compute, arguments: compute(*arguments)
    from tkernels.launcher import replay

    return replay.call


class Differentiable:
    """Gives the first output of `forward` a gradient.

    `save(outputs, *arguments)` returns the tensors and numbers, and any other state, that the gradient needs.
    `gradients(upstream, saved, state)` returns those of the leading arguments.
    `with_graph` does the same under create_graph=True, or returns None if it cannot.

    With several `values`, that many outputs get one. `upstream` is then a tuple, with None for a value not used.
    """

    def __init__(
        self,
        forward: Operator,
        save: Callable[..., Saved],
        gradients: Callable[[Any, Sequence[Any], Any], Sequence[Tensor | None]],
        with_graph: Callable[[Any, Sequence[Any], Any], Sequence[Tensor | None] | None] = lambda *_: None,
        values: int = 1,
    ) -> None:
        def remember(ctx: Any, outputs: list[Tensor], arguments: Sequence[Any]) -> None:
            saved, ctx.state = save(outputs, *arguments)
            tensors, ctx.floats = [*saved], {}
            for index, value in enumerate(saved):
                if type(value) is float:
                    tensors[index], ctx.floats[index] = None, value
            ctx.save_for_backward(*tensors)

        def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Any, ...]:
            upstream = upstreams[:values] if values > 1 else upstreams[0]
            tensors = ctx.saved_tensors
            saved = list(map(ctx.floats.get, range(len(tensors)), tensors))
            leading = (with_graph if torch.is_grad_enabled() else gradients)(upstream, saved, ctx.state)
            # once_differentiable would let a gradient penalty through with its second derivative missing.
            if leading is None:
                raise RuntimeError(
                    f"the kernels of {forward.name} have no double backward; for create_graph=True, "
                    "compute it, unsharded, under tkernels.configure(backend='reference')"
                )
            # torch takes an empty list of axes for a list of tensors, and wants a list of gradients back.
            return (*leading, *[[] if need == [] else None for need in ctx.needs_input_grad[len(leading) :]])

        def eager_forward(ctx: Any, *arguments: Any) -> Tensor:
            outputs = forward.run(*arguments)
            remember(ctx, outputs, arguments)
            return outputs[0]

        def forward_with_rest(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
            outputs = forward.run(*arguments)
            remember(ctx, outputs, arguments)
            ctx.mark_non_differentiable(*outputs[values:])
            ctx.set_materialize_grads(False)
            return tuple(outputs)

        def with_backward(run: Callable[..., Any]) -> Any:
            methods = {"forward": staticmethod(run), "backward": staticmethod(backward)}
            function: Any = type(forward.name.title().replace("_", ""), (torch.autograd.Function,), methods)
            # The `apply` in Python only serves torch.func, which never comes here, and takes a call for each argument.
            return super(torch.autograd.Function, function).apply  # type: ignore[misc]

        def traced_setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
            ctx.mark_non_differentiable(*output[values:])
            ctx.set_materialize_grads(False)
            remember(ctx, output, forward.schema.regroup(inputs))

        self._apply, self._apply_with_rest = with_backward(eager_forward), with_backward(forward_with_rest)
        self._forward = forward
        forward.registered.register_autograd(
            lambda ctx, grads: backward(ctx, *grads[:values]), setup_context=traced_setup
        )

    def __call__(self, *arguments: Any) -> Tensor:
        if needs_dispatcher(arguments):
            return self._forward(*arguments)[0]
        value: Tensor = self._apply(*arguments)
        if (applied := _applied.get()) is not None:
            applied.append((self._apply, arguments, value))
        return value

    def outputs(self, *arguments: Any) -> Sequence[Tensor]:
        """The call, with all its outputs. Those after the values have no gradient."""
        return self._forward(*arguments) if needs_dispatcher(arguments) else self._apply_with_rest(*arguments)


@contextmanager
def operator_calls(most: int | None = None) -> Iterator[deque[Call]]:
    """Collect the last operator calls that the block makes. Each call in it takes its whole path."""
    observers.append(deque(maxlen=most))
    try:
        yield observers[-1]
    finally:
        observers.pop()


@contextmanager
def applications() -> Iterator[list[Any]]:
    """Collect this thread's eager calls of a `Differentiable`: each one's function, arguments and value."""
    applied: list[Any] = []
    token = _applied.set(applied)
    try:
        yield applied
    finally:
        _applied.reset(token)


def needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """A kernel sees only memory. The dispatcher unwraps subclasses, and makes lazy negations and zeros real."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "torch.func cannot transform the kernels, or a chunked or sharded loss. Under "
            "tkernels.configure(backend='reference') it can transform the others, such as cross_entropy of whole logits"
        )
    for value in arguments:
        if isinstance(value, Tensor) and (type(value) not in PLAIN_TENSORS or value.is_neg() or value._is_zerotensor()):
            return True
    return False
