"""A loss of your own, from a Triton function for one element and the same maths in plain torch."""

import functools
import inspect
import itertools
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels._settings import configure
from tkernels._triton import triton
from tkernels.host import arguments
from tkernels.launcher.execute import recording
from tkernels.launcher.layout import Number
from tkernels.templates.elementwise import Elementwise
from tkernels.templates.elementwise.batch import Batch
from tkernels.templates.options import SLOTS

__all__ = ["check", "elementwise"]

_RESERVED = ("weight", "reduction", "normalizer", "grad_output")
# In a float64 kernel, a literal such as 0.1 may still be rounded to float32.
_TOLERANCE = 1e-6
# A compiled graph finds an operator by its name, so no name is ever given out twice.
_operator_names: set[str] = set()

_Step = Callable[[Tensor], tuple[Tensor, Tensor]]


class CustomLoss:
    """What `elementwise` makes of a function."""

    __name__: str
    __qualname__: str

    def __init__(self, kernel: Any, reference: Callable[..., Tensor]) -> None:
        functools.update_wrapper(self, reference)
        self._defaults = _read_options(kernel, reference)
        fields = [(name, bool if isinstance(default, bool) else Number) for name, default in self._defaults.items()]
        options: Any = NamedTuple("CustomOptions", fields)  # type: ignore[misc]
        self._template = Elementwise(
            _new_operator_name(reference),
            options,
            functools.partial(_each_loss, reference),
            kernel,
            is_custom=True,
        )

    def __call__(
        self,
        input: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        reduction: str = "mean",
        normalizer: float | Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        return self._template(self._batch(input, target, weight, reduction, normalizer, options))

    @torch.no_grad()
    def fused(
        self,
        input: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        reduction: str = "mean",
        normalizer: float | Tensor | None = None,
        grad_output: float | Tensor = 1.0,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient times `grad_output`, from one pass."""
        return self._template.fused(self._batch(input, target, weight, reduction, normalizer, options), grad_output)

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self.__qualname__

    def _batch(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: str,
        normalizer: float | Tensor | None,
        given: dict[str, Any],
    ) -> Batch:
        for name in given:
            if name not in self._defaults:
                raise TypeError(f"{self.__name__} has no option {name!r}; its options are {list(self._defaults)}")
        options = [
            (arguments.flag if isinstance(default, bool) else arguments.number)(name, given.get(name, default))
            for name, default in self._defaults.items()
        ]
        batch = self._template.batch(input, target, self._template.options(*options), weight, reduction, normalizer)
        arguments.require_constant("target", target)
        return batch


def elementwise(kernel: Any) -> Callable[[Callable[..., Tensor]], CustomLoss]:
    """Turn a torch function that gives each element's loss into a fused loss, which runs `kernel` on a GPU.

    The function takes `input`, `target` and options with defaults: up to five numbers, which may change at every step,
    and any bools, which are compiled in. It is what runs on a CPU, and what `check` holds the kernel to.

    The loss also takes `weight`, `reduction` and `normalizer`, as `hinge_loss` does, and has a `.fused` form.

    Args:
        kernel: A `@triton.jit` function of the input, the target and the same options, with the numbers before the
            bools. It gives each element's loss, and that loss's gradient in the input. Both tensors come in float32,
            or in float64 for a float64 input.
    """
    if not isinstance(kernel, triton.KernelInterface):
        raise TypeError(f"kernel must be a @triton.jit function, as in @elementwise(kernel); got {kernel!r}")
    return functools.partial(CustomLoss, kernel)


def check(loss: CustomLoss, input: Tensor, target: Tensor, **options: Any) -> None:
    """Test a loss's kernel on these tensors against autograd of its torch function, in float64. It needs no GPU.

    The kernel must also stay finite in `input`'s own type, and compile for an H100. Options that are not given are also
    varied: each bool is flipped, and a number that is 0 or 1 becomes 0.25 or 0.75.

    Raises:
        AssertionError: With the element at which they differ most.
        ValueError: No element has a finite loss.
    """
    if not isinstance(loss, CustomLoss):
        raise TypeError(f"loss must be one that tkernels.custom.elementwise made; got {loss!r}")
    arguments.require_tensor("input", input, arguments.FLOATS)
    if input.numel() == 0:
        raise ValueError("input must have an element to check; got an empty tensor")
    given: dict[str, Any] = options | {"reduction": "none", "normalizer": None}
    with configure(backend="reference"):
        if not loss(input.detach().double(), target, **given).isfinite().any():
            raise ValueError(f"{loss.__name__} is not finite for any of these elements, so there is nothing to check")
    for varied in _variations({name: value for name, value in loss._defaults.items() if name not in given}):
        step = functools.partial(loss.fused, target=target, **given, **varied)
        # The interpreter runs code that the compiler refuses, and would blame the maths for an `if` on a tensor.
        _compile(step, input)
        if fault := _find_fault(step, input, target):
            changes = f". The options were changed to {varied}" if varied else ""
            raise AssertionError(f"the kernel of {loss.__name__} gives another {fault}{changes}")


def _variations(defaults: dict[str, float | bool]) -> list[dict[str, Any]]:
    """No change, then the numbers off 0 and 1, and then each bool flipped as well."""
    flags = {name: not value for name, value in defaults.items() if isinstance(value, bool)}
    moved = {name: 0.75 if value else 0.25 for name, value in defaults.items() if name not in flags and value in (0, 1)}
    return [{}, *[moved] * bool(moved), *[moved | {name: value} for name, value in flags.items()]]


def _compile(step: _Step, input: Tensor) -> None:
    # Only this function needs the compiler's imports.
    from tkernels.offline.compiler import compile_launch

    with configure(backend="triton", autotune=False), recording(this_thread_only=True) as launches:
        step(input)
    try:
        for launch in launches:
            # With TRITON_INTERPRET set, nothing can be compiled.
            if isinstance(launch.kernel.function, triton.JITFunction):
                compile_launch(launch, "sm_90")
    except triton.CompilationError as error:
        # The outer errors only show our kernels calling the user's.
        innermost = error
        while isinstance(innermost.__cause__, triton.CompilationError):
            innermost = innermost.__cause__
        raise innermost from innermost.__cause__


def _find_fault(step: _Step, input: Tensor, target: Tensor) -> str | None:
    with configure(backend="reference"):
        expected = step(input.double())
    with configure(backend="triton", autotune=False):
        in_float64, in_own_type = step(input.double()), step(input)
    for what, wanted, got, rounded in zip(("loss", "gradient"), expected, in_float64, in_own_type, strict=True):
        sizes = wanted.abs().nan_to_num(0, 0)
        # Most of a hinge's losses may be 0.
        typical = sizes[sizes > 0].median().nan_to_num(0)
        differs = ~torch.isclose(got, wanted, _TOLERANCE, _TOLERANCE * typical.item() + 1e-12, equal_nan=True)
        overflows = ~rounded.isfinite() & wanted.to(rounded.dtype).isfinite()
        for wrong, values, dtype in ((differs, got, torch.float64), (overflows, rounded, input.dtype)):
            if wrong.any():
                errors = torch.where(wrong, (values - wanted).abs().nan_to_num(torch.inf), -1)
                place = tuple(int(index) for index in torch.unravel_index(errors.argmax(), input.shape))
                return (
                    f"{what} than its torch function, for {int(wrong.sum())} of {input.numel()} elements in {dtype}. "
                    f"At {list(place)}, where the input is {input[place].item():.8g} and the target "
                    f"{target[place].item():.8g}, the kernel gives {values[place].item():.8g} and torch "
                    f"{wanted[place].item():.8g}"
                )
    return None


def _each_loss(reference: Callable[..., Tensor], input: Tensor, target: Tensor, options: Any) -> Tensor:
    # A copy can be saved for the backward, even if the target was made in inference mode.
    losses = reference(input, target.to(input.dtype, copy=True), **dict(zip(options._fields, options, strict=True)))
    if not arguments.same_shape(losses.shape, input.shape):
        raise ValueError(
            f"{reference.__name__} must give a loss for each element, of shape {list(input.shape)}; "
            f"got {list(losses.shape)}"
        )
    return losses


def _read_options(kernel: Any, reference: Callable[..., Tensor]) -> dict[str, float | bool]:
    """Their defaults, in the order in which the kernel takes them."""
    name = reference.__name__
    parameters = list(inspect.signature(reference).parameters.values())
    if len(parameters) < 2 or any(x.kind not in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in parameters[:2]):
        raise TypeError(f"{name} must take the input and the target, and then its options; got {parameters}")
    defaults = {parameter.name: parameter.default for parameter in parameters[2:]}
    for option, default in defaults.items():
        if option in _RESERVED:
            raise TypeError(f"{name} must give each element's loss, and leave {option} to tkernels")
        if option in ("self", "options") or option.startswith("_"):
            raise TypeError(f"{name} may not have an option named {option}")
        if not isinstance(default, numbers.Real):
            raise TypeError(f"{option} of {name} must have a number or a bool as its default")
    numeric = [option for option, default in defaults.items() if not isinstance(default, bool)]
    if len(numeric) > len(SLOTS):
        raise TypeError(f"{name} may have {len(SLOTS)} options that are numbers; got {len(numeric)}")
    taken = list(inspect.signature(kernel.fn).parameters)[2:]
    if set(taken) != set(defaults) or set(taken[: len(numeric)]) != set(numeric):
        wanted = ["input", "target", *numeric, *[option for option in defaults if option not in numeric]]
        raise TypeError(
            f"{kernel.fn.__name__} must take ({', '.join(wanted)}), with the options of {name} and the numbers before "
            f"the bools; got ({', '.join(inspect.signature(kernel.fn).parameters)})"
        )
    return {option: defaults[option] for option in taken}


def _new_operator_name(reference: Callable[..., Tensor]) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", f"{reference.__module__}.{reference.__qualname__}").strip("_")
    name = next(name for count in itertools.count(1) if (name := f"loss{count}_{stem}_op") not in _operator_names)
    _operator_names.add(name)
    return name
