"""Make kernel launches known to autograd and to torch.compile.

A registered op costs tens of microseconds a call, which is most of a small loss. So eager code calls the
launches directly, under a bare autograd.Function, and only tracing goes through the dispatcher.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from tkernels._settings import autotune

Outputs = Iterator[list[Tensor]]
Kept = tuple[Sequence[Tensor | None], Any]
# An operator with its arguments. It writes only outputs that it allocates, so it may be run again and again.
Call = functools.partial[list[Tensor]]

_observers: list[list[Call]] = []
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    bool: "bool",
    str: "str",
    str | None: "str?",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    tuple[int, ...]: "SymInt[]",
}


class Operator:
    """Registers a generator that allocates its outputs, yields them, and then launches what fills them.

    Tracing stops at the yield, so one function gives both the shapes and the values. The schema comes from its
    annotations. The first argument that is not None is a tensor, and the last is a NamedTuple of options.
    """

    # Is given each call before it runs, when `autotune` is on. The tuner is a higher layer, so `tkernels` sets this.
    tuner: ClassVar[Callable[[Call], None]]

    def __init__(self, steps: Callable[..., Outputs]) -> None:
        self._steps = steps
        self._options, self._leading, parameters = _signature(steps)
        self.name = steps.__name__
        self.registered = torch.library.custom_op(
            f"tkernels::{self.name}",
            lambda *flat: self.run(*self.regroup(flat)),
            mutates_args=(),
            schema=f"({', '.join(parameters)}) -> Tensor[]",
        )
        self.registered.register_fake(lambda *flat: next(steps(*self.regroup(flat))))

    def __call__(self, *arguments: Any) -> list[Tensor]:
        if needs_dispatcher(arguments):
            outputs: list[Tensor] = self.registered(*arguments[:-1], *arguments[-1])
            return outputs
        return self.run(*arguments)

    def run(self, *arguments: Any) -> list[Tensor]:
        self.prepare(*arguments)
        return self.compute(*arguments)

    def prepare(self, *arguments: Any) -> None:
        """Offer the call for tuning. Code that does the same work in place, and so cannot be repeated, calls this."""
        for calls in _observers:
            calls.append(functools.partial(self._repeat, *arguments))
        # Ranks that repeated a collective unequally often would hang.
        if autotune() and getattr(arguments[-1], "group", None) is None:
            Operator.tuner(functools.partial(self._repeat, *arguments))

    def compute(self, *arguments: Any) -> list[Tensor]:
        # Unpacking asks for a second item, which runs the generator to its end.
        (outputs,) = self._steps(*arguments)
        return outputs

    @torch.no_grad()
    def _repeat(self, *arguments: Any) -> list[Tensor]:
        """A repeated call is outside its autograd.Function, with arguments that may still require a gradient."""
        return self.compute(*arguments)

    def regroup(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        values = [tuple(value) if isinstance(value, list) else value for value in flat]
        return (*values[: self._leading], self._options(*values[self._leading :]))


def _signature(steps: Callable[..., Outputs]) -> tuple[Any, int, list[str]]:
    """The class of the options, how many arguments come before them, and the schema's parameters."""
    hints = typing.get_type_hints(steps)
    *leading, (_, options) = [(name, hints.get(name)) for name in inspect.signature(steps).parameters]
    if not hasattr(options, "_fields"):
        raise TypeError(f"the last argument of {steps.__name__} must be a NamedTuple of options; got {options}")
    parameters = [*leading, *typing.get_type_hints(options).items()]
    for name, kind in parameters:
        if kind not in _SCHEMA_TYPES:
            raise TypeError(f"{name} of {steps.__name__} must be one of {list(_SCHEMA_TYPES)}; got {kind}")
    return options, len(leading), [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in parameters]


class Differentiable:
    """Gives the first output of `forward` a gradient.

    `keep(outputs, *arguments)` returns the tensors, and any other state, that the gradient needs.
    `gradients(upstream, tensors, state)` returns those of the leading arguments.
    `with_graph` does the same under create_graph=True, or returns None if it cannot.

    With several `values`, that many outputs get one. `upstream` is then a tuple, with None for a value not used.
    """

    def __init__(
        self,
        forward: Operator,
        keep: Callable[..., Kept],
        gradients: Callable[[Any, Sequence[Any], Any], Sequence[Tensor | None]],
        with_graph: Callable[[Any, Sequence[Any], Any], Sequence[Tensor | None] | None] = lambda *_: None,
        values: int = 1,
    ) -> None:
        def remember(ctx: Any, outputs: list[Tensor], arguments: Sequence[Any]) -> None:
            tensors, ctx.state = keep(outputs, *arguments)
            ctx.save_for_backward(*tensors)

        def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Any, ...]:
            upstream = upstreams if values > 1 else upstreams[0]
            leading = (with_graph if torch.is_grad_enabled() else gradients)(upstream, ctx.saved_tensors, ctx.state)
            # once_differentiable would let a gradient penalty through with its second derivative missing.
            if leading is None:
                raise RuntimeError(
                    f"the kernels of {forward.name} have no double backward; for create_graph=True, "
                    "compute it, unsharded, under tkernels.configure(backend='reference')"
                )
            # torch takes an empty list of axes for a list of tensors, and wants a list of gradients back.
            return (*leading, *[[] if need == [] else None for need in ctx.needs_input_grad[len(leading) :]])

        def eager_forward(ctx: Any, *arguments: Any) -> Tensor | tuple[Tensor, ...]:
            outputs = forward.run(*arguments)
            remember(ctx, outputs, arguments)
            if values == 1:
                return outputs[0]
            ctx.set_materialize_grads(False)
            return tuple(outputs[:values])

        def traced_setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
            ctx.mark_non_differentiable(*output[values:])
            ctx.set_materialize_grads(False)
            remember(ctx, output, forward.regroup(inputs))

        methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(backward)}
        function: Any = type(forward.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._apply = function.apply
        self._forward = forward
        self._values = values
        forward.registered.register_autograd(
            lambda ctx, grads: backward(ctx, *grads[:values]), setup_context=traced_setup
        )

    def __call__(self, *arguments: Any) -> Tensor:
        value: Tensor = self._forward(*arguments)[0] if needs_dispatcher(arguments) else self._apply(*arguments)
        return value

    def values(self, *arguments: Any) -> Sequence[Tensor]:
        """The call, for several values."""
        return self._forward(*arguments)[: self._values] if needs_dispatcher(arguments) else self._apply(*arguments)


@contextmanager
def operator_calls() -> Iterator[list[Call]]:
    """Collect the operator calls that the block makes."""
    _observers.append([])
    try:
        yield _observers[-1]
    finally:
        _observers.pop()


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
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN_TENSORS or value.is_neg() or value._is_zerotensor()
        ):
            return True
    return False
