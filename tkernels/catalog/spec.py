"""An op as data: all that the contract tests, the benchmark and `tkernels explain` know about it."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from tkernels.host.arguments import FLOATS, acc_dtype
from tkernels.launcher.layout import footprint

F = TypeVar("F", bound=Callable[..., Any])
Shape = tuple[int, ...]
Arguments = dict[str, Any]
# Arguments that replace a case's own, as pairs.
Options = tuple[tuple[str, Any], ...]

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in sorted(FLOATS.members, key=str)}
SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}
MAX_ELEMENTS = 2**40


def dtype_name(given: object) -> str:
    """The key of DTYPES that a user may have meant."""
    name = str(given).strip().lower().removeprefix("torch.")
    return SHORT_DTYPES.get(name, name)


def rows_and_classes(arguments: Arguments) -> Shape:
    """The shape whose axis 1 runs through memory as the class axis of a call's input does."""
    input = arguments["input"]
    dim = arguments["dim"] % input.ndim if input.ndim > 1 else 0
    inner = math.prod(size for size, step in zip(input.shape, input.stride(), strict=True) if step < input.stride(dim))
    rows = input.numel() // max(input.shape[dim] * inner, 1)
    return (rows, input.shape[dim], inner) if inner > 1 else (rows, input.shape[dim])


def reduced(losses: Tensor, reduction: str, normalizer: float | Tensor | None) -> Tensor:
    """For the eager versions."""
    if normalizer is not None:
        return losses.sum() / normalizer
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def streaming_bytes(arguments: Arguments, width: int = 1) -> int:
    """Read every tensor, write the gradient, and, if unreduced, write the losses and read their gradient."""
    input: Tensor = arguments["input"]
    unreduced = 2 * input.numel() // width * max(input.itemsize, 4) if arguments.get("reduction") == "none" else 0
    return footprint(input) + unreduced + sum(footprint(x) for x in arguments.values() if torch.is_tensor(x))


def standing_for(public: Callable[..., Any]) -> Callable[[F], F]:
    """Names a function that calls `public` as the tests and the benchmark need: with flat tensors, for one value."""

    def rename(function: F) -> F:
        function.__name__ = public.__name__
        function.__doc__ = public.__doc__
        return function

    return rename


class Sampler:
    """Seeded random tensors of one type on one device. Meta tensors cost nothing at any size."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)
        self._where: dict[str, Any] = {"device": self.device, "generator": generator}

    def normal(self, shape: Sequence[int], mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, dtype=acc_dtype(self.dtype), **self._where) + mean).to(self.dtype)

    def uniform(self, shape: Sequence[int], low: float, high: float) -> Tensor:
        return (torch.rand(shape, dtype=acc_dtype(self.dtype), **self._where) * (high - low) + low).to(self.dtype)

    def integers(self, shape: Sequence[int], low: int, high: int) -> Tensor:
        return torch.randint(low, high, shape, **self._where)


class Case(NamedTuple):
    """One way to call an op. `make` gives its keyword arguments for any shape; `shape` is a small, odd one."""

    shape: Shape
    make: Callable[[Sampler, Shape], Arguments]


class Workload(NamedTuple):
    """A line of the benchmark. `shape` maps a rough element count to a shape.

    `max_counted` caps the element count where the kernels are interpreted, for those that are slow there; 0 leaves the
    workload out of a quick count. A full count takes the `real` shape alone, if there is one. For a linear head it
    may take `compared` shapes instead, at which the gradients' errors are measured too. `title` stands for `case` in
    reports and goals, if a case has several lines. The `frozen` arguments get no gradient.
    """

    case: str
    dtype: torch.dtype
    shape: Callable[[int], Shape]
    max_counted: int | None = None
    title: str | None = None
    real: Shape | None = None
    options: Options = ()
    frozen: tuple[str, ...] = ()
    compared: tuple[Shape, ...] = ()

    @property
    def name(self) -> str:
        return self.title or self.case


class Goal(NamedTuple):
    """A timed target: in the workloads of `case` whose size is in `elements`, be `speedup` times as fast as `against`.

    `against` is "copy" for the copy bandwidth, "eager", "torch.compile", or one of the op's baselines. `passes` is
    "forward", "forward+backward" or "fused"; the baseline is timed on `baseline_passes`, if that differs.
    """

    case: str
    against: str
    speedup: float
    elements: range
    passes: str = "forward+backward"
    baseline_passes: str | None = None
    clock: Literal["device", "wall"] = "device"
    # Against "copy": the bytes that these passes move by design, as a multiple of the minimum.
    traffic: float = 1.0
    # One of the op's `budgets`, in place of the default.
    budget: str | None = None


# In float32, 256 MB and up is several times any L2 cache. A small call is bound by the host.
LARGE = range(64_000_000, 2**63)
SMALL = range(8192)
# Starts the name of a run of the op itself, with one of its `budgets`.
BUDGETED = "budget"


@dataclass(frozen=True)
class Op:
    """
    Attributes:
        eager: The same call as a torch user would write it. It is the baseline, with and without
            torch.compile. It shares no code with the op, so in float64 it is also the oracle, unless the tests
            hold a better one. Its backward raises NotImplementedError for a gradient that torch lacks.
        cases: Together they reach every variant of the kernels. The first is the plainest: it sets no options.
        min_traffic: The least traffic that gives the value and the gradients for these arguments.
        axes: What a case's shape means, and `ranks`, how many axes it may have.
        differentiable: The arguments that get a gradient.
        labels: The arguments that hold labels or indices, each with a value that is bad for any shape.
        options: Values for the property tests to draw. Each is exact in every type, so that the oracle has the
            same kinks and thresholds.
        flops: The arithmetic of the value and the gradients, which places the op on a roofline.
        traits: What sets the op apart for the tests. "matmul": its kernels run between matmuls.
            "per image": its element is an image of a ragged batch. "per token": it has no reduction, and its
            function here combines its values. "softmax": it has long sums of exponentials. "cancels": a gradient is a
            difference, such as p - t. "variant": it runs another op's kernels with one constant changed.
            "solver": it runs the assignment solver, which limits its queries.
        baselines: Other implementations to time, each as a function that imports and returns it.
        budgets: Values of `memory_budget` to run beside the default, by their titles.
        unchecked: The baselines that do only part of the work, and so are a ceiling rather than an answer.
        elements: What a report's figures are per, for a shape.
        shape_of: The shape of a case that launches as a real call does. By default, its tensors' broadcast shape.
        few_rows: A shape that is quick to interpret, and has rows as long. By default the first axis is cut.
        schedule: For an op that runs its kernels between matmuls: its plan in words, for these arguments and
            the names of those that are trained.
    """

    function: Callable[..., Any]
    eager: Callable[..., Any]
    cases: Mapping[str, Case]
    workloads: Sequence[Workload]
    min_traffic: Callable[[Arguments], int]
    axes: str
    ranks: range
    fused: Callable[..., tuple[Tensor, ...]] | None = None
    module: type[torch.nn.Module] | None = None
    differentiable: tuple[str, ...] = ("input",)
    labels: tuple[tuple[str, int], ...] = ()
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    flops: Callable[[Arguments], int] = lambda arguments: 0
    baselines: Mapping[str, Callable[[], Callable[..., Any]]] = field(default_factory=dict)
    budgets: Mapping[str, int] = field(default_factory=dict)
    goals: Sequence[Goal] = ()
    traits: tuple[Literal["matmul", "per image", "per token", "softmax", "cancels", "variant", "solver"], ...] = ()
    unchecked: tuple[str, ...] = ()
    elements: Callable[[Sequence[int]], int] = math.prod
    shape_of: Callable[[Arguments], Sequence[int]] | None = None
    few_rows: Callable[[Shape], Shape] = lambda shape: (
        min(shape[0], max(2**16 // math.prod(shape[1:]), 2)),
        *shape[1:],
    )
    schedule: Callable[[Arguments, Sequence[str]], str] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def primary(self) -> str:
        """The first argument, which is a tensor in every case."""
        return next(iter(inspect.signature(self.function).parameters))

    def make(self, case: str, draw: Sampler, shape: Shape, options: Options = ()) -> Arguments:
        return self.cases[case].make(draw, shape) | dict(options)

    def with_frozen(self, names: Sequence[str]) -> "Op":
        trained = tuple(name for name in self.differentiable if name not in names)
        return replace(self, differentiable=trained, fused=None) if names else self

    def describe_shape(self, shape: Sequence[int]) -> str:
        names = re.split(", | and ", self.axes)
        if len(names) == 1:
            return f"{list(shape)} is {self.axes}."
        sizes = [*map(str, shape[: len(names) - 1]), " x ".join(map(str, shape[len(names) - 1 :]))]
        named = [f"{name.removeprefix('any ')} = {size}" for name, size in zip(names, sizes, strict=False) if size]
        return f"In {list(shape)}, {', '.join(named)}."

    def require_shape(self, name: str, shape: Sequence[int]) -> None:
        """Refuse a shape, typed by a user, that no case can take."""
        if len(shape) not in self.ranks:
            example = list(next(iter(self.cases.values())).shape)
            raise ValueError(f"{name} for {self.name} is {self.axes}, such as {example}; got {list(shape)}")
        if self.elements([max(size, 1) for size in shape]) > MAX_ELEMENTS:
            raise ValueError(f"{name} may hold at most 2^40 elements; got {list(shape)}")

    def step(
        self, function: Callable[..., Any], arguments: Arguments, grad_output: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Call `function`, which takes this op's arguments, and go back through it: values, then gradients."""
        if not self.differentiable:
            return tuple(function(**arguments))
        leaves = {name: arguments[name].detach().requires_grad_() for name in self.differentiable}
        value = function(**{**arguments, **leaves})
        return value.detach(), *torch.autograd.grad(value, list(leaves.values()), grad_output)
