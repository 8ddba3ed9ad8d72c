"""What the head returns in place of logits."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tkernels import _torch
from tkernels.integrations.language import IGNORE_INDEX, NotFusableError


class Scaling(NamedTuple):
    """The map from the head's output x to the logits: inner * x, or outer * tanh(inner * x)."""

    inner: float = 1.0
    outer: float | None = None


class Request(NamedTuple):
    """The cross entropy that the model asks for."""

    scaling: Scaling
    has_later_bias: bool
    target: Tensor
    ignore_index: int
    reduction: str


class Listener(Protocol):
    """Whoever made a stand-in, and is told what the model does with it."""

    def admit_bias(self, bias: Tensor) -> None: ...

    def answer(self, results: dict[str, Tensor], request: Request) -> Tensor: ...


@dataclass(eq=False)
class StandIn:
    """Logits without values. They follow the model's bias, scale and cap up to its cross entropy, and refuse all else.

    This is no tensor, so no operation can reach it unseen, and `torch.compile` traces it away.
    `results` are the loss and any statistics. They travel through the head's hooks, where FSDP2 and ZeRO-3 arrange to
    gather the weight when a gradient reaches one.
    """

    results: dict[str, Tensor]
    listener: Listener
    shape: tuple[int, ...]
    dtype: torch.dtype
    scaling: Scaling
    has_later_bias: bool

    @property
    def device(self) -> torch.device:
        return self.results["loss"].device

    # ColwiseParallel's hook lays the logits out over the ranks. Each of them already has the whole loss.
    @property
    def placements(self) -> tuple[()]:
        return ()

    def redistribute(self, *args: object, **kwargs: object) -> "StandIn":
        return self

    def to_local(self) -> "StandIn":
        return self

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "StandIn":
        return self

    def float(self) -> "StandIn":
        return self

    def to(self, *args: object, **kwargs: object) -> "StandIn":
        if any(isinstance(value, torch.dtype) and not value.is_floating_point for value in (*args, *kwargs.values())):
            _refuse("a cast to integers")
        return self

    def view(self, *shape: Any) -> "StandIn":
        flat = (math.prod(self.shape[:-1]), self.shape[-1])
        if len(shape) != 2 or shape[0] not in (-1, flat[0]) or shape[1] not in (-1, flat[1]):
            raise NotFusableError(f"it views logits of shape {self.shape} as {shape}")
        return StandIn(self.results, self.listener, flat, self.dtype, self.scaling, self.has_later_bias)

    reshape = view

    def tanh(self) -> "StandIn":
        if self.scaling.outer is not None:
            _refuse("a second tanh")
        return self._scaled(Scaling(self.scaling.inner, 1.0))

    def __mul__(self, factor: object) -> "StandIn":
        if not isinstance(factor, (int, float)) or factor <= 0:
            _refuse("a factor that is not a positive Python number")
        inner, outer = self.scaling
        return self._scaled(Scaling(inner * factor) if outer is None else Scaling(inner, outer * factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: object) -> "StandIn":
        if not isinstance(divisor, (int, float)):
            _refuse("a divisor that is not a Python number")
        return self * (1 / divisor)

    def __add__(self, bias: object) -> "StandIn":
        is_first = not self.has_later_bias and self.scaling == Scaling()
        if not (is_first and isinstance(bias, Tensor) and self._has_one_value_a_class(bias)):
            _refuse("a sum that is more than one bias straight after the head")
        self.listener.admit_bias(bias)
        # Of the same kind, since ZeRO-3 must also find the loss in the output of the module that holds this bias.
        return type(self)(self.results, self.listener, self.shape, self.dtype, self.scaling, True)

    __radd__ = __add__

    def __sub__(self, other: object) -> NoReturn:
        _refuse("a difference")

    __rsub__ = __sub__

    # Left to Python, `logits *= 2` in a hook would bind a new stand-in there and be lost.
    def __imul__(self, other: object) -> NoReturn:
        _refuse("a change in place")

    __itruediv__ = __iadd__ = __imul__

    def __getitem__(self, index: object) -> Any:
        _refuse("indexing")

    def __setitem__(self, index: object, value: Tensor) -> None:
        _refuse("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Tensor, name):
            _refuse(name)
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        # This is how torch.compile sees `logits + bias`.
        if function.__name__ == "add" and len(args) == 2 and not kwargs:
            logits, bias = args if isinstance(args[0], StandIn) else args[::-1]
            return logits.__add__(bias)
        if function is F.cross_entropy:
            return _cross_entropy(*args, **(kwargs or {}))
        _refuse(function.__name__)

    def _has_one_value_a_class(self, bias: Tensor) -> bool:
        return 1 <= bias.ndim <= len(self.shape) and bias.shape[-1] == bias.numel() == self.shape[-1]

    def _scaled(self, scaling: Scaling) -> "StandIn":
        return StandIn(self.results, self.listener, self.shape, self.dtype, scaling, self.has_later_bias)


class KeyedStandIn(StandIn, dict[str, Tensor]):
    """A stand-in that shows its results as the entries of a dict.

    DeepSpeed's ZeRO-3 gathers a weight again for the backward pass only if it can wrap a tensor among the module's
    outputs, and it looks only into lists, tuples and dicts.
    """

    def keys(self) -> Any:
        return list(self.results)

    def __getitem__(self, key: object) -> Any:
        return self.results[key] if isinstance(key, str) else _refuse("indexing")

    def __setitem__(self, key: object, value: Tensor) -> None:
        if not isinstance(key, str):
            _refuse("indexing")
        self.results[key] = value


def _cross_entropy(
    input: StandIn,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if weight is not None or label_smoothing or reduction == "none" or size_average is not None or reduce is not None:
        _refuse("a cross entropy with class weights, with smoothing or without a reduction")
    if not isinstance(input, StandIn) or len(input.shape) != 2 or target.shape != input.shape[:1]:
        _refuse("a cross entropy that does not have one label a row")
    request = Request(input.scaling, input.has_later_bias, target, ignore_index, reduction)
    return input.listener.answer(input.results, request)


def _refuse(use: str) -> NoReturn:
    raise NotFusableError(f"the model, its loss function or a hook needs the logits for {use}")


# FSDP2 gathers the weight again for the backward pass only if it finds the results in the head's output.
_torch.register_pytree_node(
    StandIn,
    lambda logits: (
        [logits.results],
        (logits.listener, logits.shape, logits.dtype, logits.scaling, logits.has_later_bias),
    ),
    lambda children, rest: StandIn(next(iter(children)), *rest),
)
