import inspect
import math
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.gamma_oracle import ORACLES
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.offline.compiler import compile_launch
from tkernels.offline.meter import Meter
from tkernels.ops.hinge import api as hinge

ROOT = Path(__file__).parents[1]
BACKENDS = ["interpreted", "cuda"] if torch.cuda.is_available() else ["interpreted"]
# How approximate instructions err, if the "interpreted" backend is to run the kernels' PTX instead.
EMULATED = os.environ.get("EMULATE")
HINGE = hinge.HINGE.triton_backend.kernel
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def is_detection(op):
    """These have no normalizer. tests/ops/detection holds them to the rest."""
    return "per image" in op.traits


def is_per_token(op):
    return "per token" in op.traits


def has_matmul(op):
    return "matmul" in op.traits


def is_loss(op):
    return "reduction" in inspect.signature(op.eager).parameters or has_normalizer(op)


def has_normalizer(op):
    return "normalizer" in inspect.signature(op.function).parameters


def max_elements(op):
    """For a shape that a test makes up. An op that caps its counted benchmark is slow to interpret, or to judge."""
    return 1500 if all(workload.max_counted is not None for workload in op.workloads) else 20000


def every(op):
    return True


def no(op):
    return False


def is_original(op):
    """A variant differs from another op in a constant, so CI asks it only for values and binaries."""
    return "variant" not in op.traits


def leads_family(op):
    """For what the ops of one folder get from the same code."""
    return op is next(other for other in OPS.values() if other.eager.__module__ == op.eager.__module__)


def leads_template(op):
    """For what the ops of one template get from the same code. Detection stands for those on none."""
    return op.name in ("hinge_loss", "cross_entropy", "linear_cross_entropy", "ssd_loss")


def has_own_host_code(op):
    """For what autograd and the checks do around the kernels: one op of each template, and each op that is on none."""
    followers = ("binary_cross_entropy_with_logits", "sigmoid_focal_loss", "box_iou_loss", "multi_margin_loss")
    return is_original(op) and op.name not in (*followers, "distill_loss", "linear_distill_loss")


def is_sample(op):
    """For what all ops get from the same code."""
    return op is next(iter(OPS.values()))


def tier(*, quick=True, ci=True, versions=False):
    """The marks of a test that `make test` runs, or only CI, or only the check before a release."""
    if not ci:
        return [pytest.mark.exhaustive]
    return [pytest.mark.slow] * (not quick) + [pytest.mark.versions] * versions


def turn_of(op, index):
    """Where an op's case or call number `index` starts a rotation. It stays put as ops and cases are added."""
    return zlib.crc32(op.name.encode()) + index


def all_cases(where=every):
    """Each op and case, with a title, and whether it is the op's first."""
    for op in filter(where, OPS.values()):
        for index, (name, case) in enumerate(op.cases.items()):
            yield op, case, f"{op.name}: {name}", index == 0


def cases_in_turn(where=every):
    for op, case, title, first in all_cases(where):
        yield turn_of(op, list(op.cases.values()).index(case)), op, case, title, first


def each_op(where=every, *, quick=every, ci=is_original, versions=no):
    ops = [
        pytest.param(op, id=op.name, marks=tier(quick=quick(op), ci=ci(op), versions=versions(op)))
        for op in filter(where, OPS.values())
    ]
    return pytest.mark.parametrize("op", ops)


def each_case(where=every, *, quick=every, ci=is_original, versions=no, later_cases=True):
    """`make test` has each op's first case. CI has its `later_cases` too."""
    cases = []
    for op, case, title, first in all_cases(where):
        marks = tier(quick=first and quick(op), ci=ci(op) and (first or later_cases), versions=versions(op))
        cases.append(pytest.param(op, case, id=title, marks=marks))
    return pytest.mark.parametrize(("op", "case"), cases)


def rotation(name, choices, *, first_meets_all=False, ci=is_original, where=every):
    """Each case with each of `choices`. In CI a case meets one, in turn, but an op's first may meet them all."""
    pairs = []
    for turn, op, case, title, first in cases_in_turn(where):
        for index, (label, choice) in enumerate(choices.items()):
            own = index == turn % len(choices)
            marks = tier(quick=own, ci=ci(op) and (own or (first and first_meets_all)))
            pairs.append(pytest.param(op, case, choice, id=f"{title}-{label}", marks=marks))
    return pytest.mark.parametrize(("op", "case", name), pairs)


each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)


def plainest(op):
    return next(iter(op.cases.values()))


def map_tensors(change, arguments):
    return {name: change(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def arguments(self, case, dtype=torch.float32, shape=None):
        return case.make(Sampler(dtype, self.device), case.shape if shape is None else shape)

    def run(self, function, *args, **kwargs):
        """Call under the meter, and hold the call to what every call promises."""
        with Meter() as self.meter:
            result = function(*args, **kwargs)
        assert self.meter.races == []
        assert self.meter.syncs == 0
        if self.name == "reference":
            assert self.meter.kernel_launches == 0
        elif all(tensor.numel() for tensor in (result if isinstance(result, tuple) else [result])):
            assert self.meter.kernel_launches > 0
        return result

    def stops(self, message=""):
        """The block must fail an assertion. As that ends a CUDA process, test_assertions.py tries those apart."""
        if self.name == "cuda":
            pytest.skip("an assertion would end the process")
        return pytest.raises(RuntimeError, match=f"^tkernels: .*{message}")

    def value_and_grad(self, function, input, *args, grad_output=None, **kwargs):
        def step():
            leaf = input.detach().requires_grad_()
            value = function(leaf, *args, **kwargs)
            seed = torch.ones_like(value) if grad_output is None else grad_output
            return value.detach(), torch.autograd.grad(value, leaf, seed)[0]

        return self.run(step)


def eager_value(op, arguments):
    """By way of the CPU, which has ops in types that CUDA lacks, such as torch.igammac in 16 bits."""
    return op.eager(**map_tensors(torch.Tensor.cpu, arguments)).to(arguments[op.primary].device)


def filled_like_value(op, arguments, number):
    """An upstream gradient that is one number, expanded."""
    value = eager_value(op, arguments)
    return torch.tensor(number, device=value.device).expand_as(value)


def grad_output_for(op, arguments):
    """Not 1, and different for each element."""
    if not op.differentiable:
        return None
    value = eager_value(op, arguments)
    return Sampler(torch.bfloat16, value.device, seed=1).uniform(value.shape, 0.5, 2).to(value.dtype)


def oracle(op):
    """What gives the truth for float64 arguments on the CPU."""
    return ORACLES.get(op.name, op.eager)


def cpu_step(op, function, arguments, grad_output, dtype):
    """A step through `function` on the CPU, with every floating-point argument in `dtype`."""
    arguments = map_tensors(lambda x: x.to("cpu", dtype if x.is_floating_point() else x.dtype), arguments)
    return op.step(function, arguments, None if grad_output is None else grad_output.to("cpu", dtype))


def torch_error(op, arguments, grad_output, dtype, index, wanted):
    """The error of torch's own result number `index` in `dtype`, or 0 if it has none."""
    if op.differentiable:
        # One gradient at a time, as torch may lack another.
        op = replace(op, differentiable=(op.differentiable[index - 1],))
        index = min(index, 1)
    try:
        result = cpu_step(op, op.eager, arguments, grad_output, dtype)[index]
    except NotImplementedError:
        return 0.0
    return (result.double() - wanted).norm().nan_to_num(0, 0)


def typical_float32_error(op, arguments, grad_output, index):
    """Torch's error in a few numbers varies severalfold by luck. This is its root mean square over nearby arguments."""
    errors = []
    for step in range(4):
        nearby = arguments | {name: arguments[name] * (1 + step / 1000) for name in op.differentiable}
        wanted = cpu_step(op, oracle(op), nearby, grad_output, torch.float64)[index]
        errors.append(float(torch_error(op, nearby, grad_output, torch.float32, index, wanted)))
    return math.hypot(*errors) / len(errors) ** 0.5


def typical_16_bit_error(op, arguments):
    """The same for a head's loss. Ours never rounds a label's logit, and so does not share torch's luck."""
    errors, on_cpu = [], map_tensors(torch.Tensor.cpu, arguments)
    for step in range(4):
        nearby = on_cpu | {"input": on_cpu["input"] * (1 + step / 64)}
        wanted = oracle(op)(**map_tensors(lambda x: x.double() if x.is_floating_point() else x, nearby))
        errors.append(float((op.eager(**nearby).double() - wanted).norm().nan_to_num(0, 0)))
    return max(math.hypot(*errors) / len(errors) ** 0.5, error_of_torchs_matmul(op, on_cpu))


def error_of_torchs_matmul(op, arguments):
    """What its rounding costs these very arguments, with each label's logit exact and all else in float64."""
    if op.name != "linear_cross_entropy":
        return 0.0
    exact = map_tensors(lambda x: x.double() if x.is_floating_point() else x, arguments)
    layer = ("input", "linear_weight", "linear_bias")
    logits, rounded = (torch.nn.functional.linear(*map(given.get, layer)) for given in (exact, arguments))
    is_label = arguments["target"][..., None] == torch.arange(logits.shape[-1])
    # A bias for each token and class puts the rounding into the float64 logits.
    bias = torch.where(is_label, 0, rounded.double() - logits) + exact.get("linear_bias", 0)
    return float((op.eager(**exact | {"linear_bias": bias}) - op.eager(**exact)).abs().nan_to_num(0, 0))


def float64_error(op, arguments, grad_output, index):
    """The error of torch's float64 result, which no wider type shows. It is float32's, 29 bits further down."""
    return 2**-29 * typical_float32_error(op, arguments, grad_output, index)


def floor_ulps(op, dtype, approximate):
    """The gamma ops are exp(y) times a sum, and one rounding of y costs them |y| ulp of their arithmetic's type.

    A GPU's `approximate` exponential and division, which float32 uses, may each be 2 ulp off.
    """
    return 8 if op.name in ORACLES and dtype.itemsize >= 4 else 3 if approximate and dtype == torch.float32 else 2


def has_short_cap(op, arguments):
    is_lean = not (arguments.get("label_smoothing") or arguments.get("z_loss"))
    return (
        op.name.endswith("cross_entropy")
        and is_lean
        and arguments[op.primary].itemsize == 2
        and (arguments.get("softcap") or math.inf) <= 60
    )


def errors_and_limits(op, arguments, grad_output, actual, approximate):
    """Each result's error against float64 by relative norm, and its limit: twice torch's in that type, or a few ulp."""
    exact = cpu_step(op, oracle(op), arguments, grad_output, torch.float64)
    for index, (got, wanted) in enumerate(zip(actual, exact, strict=True)):
        got = got.cpu()
        assert got.shape == wanted.shape
        if not got.is_floating_point():
            yield float(not torch.equal(got, wanted)), 0.0
            continue
        # Where the truth is 0, as off a label, no tolerance applies.
        assert not got[wanted == 0].any()
        info, size = torch.finfo(got.dtype), float(wanted.double().norm())
        floor = floor_ulps(op, got.dtype, approximate) * info.eps * size
        # A matrix product rounds its logits to the arguments' type, whatever that of the loss.
        dtype = arguments[op.primary].dtype if has_matmul(op) else got.dtype
        if has_matmul(op) and dtype == torch.float32:
            # A product's long sums round as the machine's BLAS orders them, with luck of their own on each side.
            allowed = max(2 * typical_float32_error(op, arguments, grad_output, index), floor)
        elif has_matmul(op) and dtype.itemsize == 2 and got.ndim == 0:
            allowed = max(2 * typical_16_bit_error(op, arguments), floor)
        else:
            allowed = max(2 * torch_error(op, arguments, grad_output, dtype, index, wanted), floor)
        if ("softmax" in op.traits or "box_loss" in arguments) and dtype == torch.float64:
            # Here the oracle's own rounding is as large as ours.
            allowed = max((2 + 1) * float64_error(op, arguments, grad_output, index), floor)
        if index == 0 and has_short_cap(op, arguments):
            # The short cap's bound, for losses of about 1. Torch's loss in the logits' type is 100 times further off.
            allowed = max(allowed, arguments["softcap"] * 2**-20 * size)
        # A gradient that is subnormal in its type can be no closer than half a step of that type.
        allowed += info.smallest_normal * info.eps * got.numel() ** 0.5 / 2
        yield float((got.double() - wanted).norm()) / (size or 1), float(allowed) / (size or 1)


def assert_accurate(op, arguments, grad_output, actual, approximate=False):
    approximate = approximate or actual[0].is_cuda or EMULATED
    for error, limit in errors_and_limits(op, arguments, grad_output, actual, approximate):
        assert error <= limit


def assert_step_accurate(backend, op, arguments):
    grad_output = grad_output_for(op, arguments)
    actual = backend.run(op.step, op.function, arguments, grad_output)
    assert_accurate(op, arguments, grad_output, actual)
    return actual


def instructions_per_element(launch, tiles_per_step=1):
    """In the loop that moves the most bytes, on sm_90."""
    binary, config = compile_launch(launch, "sm_90"), launch.plan.config
    assert binary.spill_bytes == 0
    return len(binary.busiest_loop) * 32 * config.num_warps / (tiles_per_step * math.prod(config.kwargs.values()))


def require_model(name):
    import huggingface_hub

    try:
        for file in ("config.json", "model.safetensors", "tokenizer.json"):
            huggingface_hub.hf_hub_download(name, file)
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        # A server that answers with an error is not the same as no network.
        if isinstance(error.__cause__, huggingface_hub.errors.HfHubHTTPError):
            raise
        pytest.skip(f"offline, and {name} is not in the cache")


def golden(name):
    """Parametrise over the cases of a golden file, each a dict of tensors."""
    cases = {}
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz") as file:
        for key in file:
            case, field = key.split(".")
            cases.setdefault(case, {"name": case})[field] = torch.from_numpy(file[key])
    return pytest.mark.parametrize("golden", cases.values(), ids=cases.keys())


def assert_matches_golden(actual, expected):
    rtol, atol = (1e-11, 1e-12) if expected.dtype == torch.float64 else (2e-5, 2e-5)
    torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)
