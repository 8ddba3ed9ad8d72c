"""What the head must know in advance, as it computes the loss before the model asks for it.

It is learned by running the model's forward on a hollow copy, which computes nothing with the weights. So the model
may be huge, sharded, on the meta device or in need of a GPU that it is not on yet, and none of its state changes.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from tkernels import _torch
from tkernels.integrations.language import IGNORE_INDEX, NotFusableError
from tkernels.integrations.transformers.head import shape_of
from tkernels.integrations.transformers.stand_in import Request, Scaling, StandIn

# The ignored one shows whether the model drops such tokens before its head.
_LABELS = (1, 2, IGNORE_INDEX, 3, 4)


class HeadSpec:
    """What a model does between its head and its cross entropy, and how it makes targets of its labels."""

    def __init__(self, scaling: Scaling, shifts_labels: bool, drops_ignored: bool, bias_name: str | None) -> None:
        # As floats, torch.compile(dynamic=True) would make these symbols, and fail to equate them with the model's.
        self._factors = tuple(repr(float(factor)) for factor in scaling if factor is not None)
        self.shifts_labels = shifts_labels
        self.takes_shift_labels = False
        self.drops_ignored = drops_ignored
        self.bias_name = bias_name

    @property
    def scaling(self) -> Scaling:
        return Scaling(*[float(factor) for factor in self._factors])

    @property
    def softcap(self) -> float | None:
        return self.scaling.outer

    @property
    def logit_scale(self) -> float:
        return self.scaling.inner * (self.scaling.outer or 1.0)

    def later_bias(self, model: nn.Module) -> Tensor | None:
        """The tensor that the model will add to its head's output."""
        if self.bias_name is None:
            return None
        found: object = model
        for name in self.bias_name.split("."):
            found = getattr(found, name, None)
        if not isinstance(found, Tensor):
            raise NotFusableError(f"its bias {self.bias_name} has gone: patch it again")
        return found

    def target(self, arguments: Mapping[str, Any], ignore_index: int, rows: int) -> Tensor:
        """The flat target that the model will make from the arguments of its forward, when its head gets `rows`."""
        labels, needs_shift = self._labels(arguments)
        if needs_shift:
            labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        labels = labels.reshape(-1)
        return labels[_kept_places(labels, ignore_index, rows)] if self.drops_ignored else labels

    def like_labels(self, values: Tensor, fill: int, arguments: Mapping[str, Any], ignore_index: int) -> Tensor:
        """The inverse of `target`: each row's value goes to the place of its label, and other places get `fill`."""
        labels, needs_shift = self._labels(arguments)
        if self.drops_ignored:
            places = _kept_places(labels.reshape(-1), ignore_index, values.shape[0]).to(values.device)
            values = values.new_full((labels.numel(),), fill).index_copy(0, places, values)
        values = values.view(labels.shape)
        # FSDP2 warns of an output that is a view.
        return F.pad(values[..., :-1], (1, 0), value=fill) if needs_shift else values.clone()

    def _labels(self, arguments: Mapping[str, Any]) -> tuple[Tensor, bool]:
        """The labels that the model will use, and whether it will shift them."""
        if self.takes_shift_labels and arguments.get("shift_labels") is not None:
            return arguments["shift_labels"], False
        return arguments["labels"], self.shifts_labels


def _kept_places(labels: Tensor, ignore_index: int, rows: int) -> Tensor:
    """A boolean index would wait for the device, to learn a count that the head's input already gives."""
    return (labels == ignore_index).argsort(stable=True)[:rows]


def learn_spec(model: PreTrainedModel, head: nn.Module) -> HeadSpec:
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise NotFusableError("its forward takes no labels")
    labels = torch.tensor([_LABELS], device="cpu")
    probe = _Probe(model, head)
    request = probe.request_for(labels=labels)
    if request.ignore_index != IGNORE_INDEX:
        raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {IGNORE_INDEX}")
    bias_name = probe.bias_name if request.has_later_bias else None
    for shifts_labels, drops_ignored in ((True, False), (False, False), (False, True)):
        spec = HeadSpec(request.scaling, shifts_labels, drops_ignored, bias_name)
        if torch.equal(request.target, spec.target({"labels": labels}, IGNORE_INDEX, len(_LABELS) - 1)):
            spec.takes_shift_labels = _takes_shift_labels(model, head, labels)
            return spec
    raise NotFusableError("its targets are neither the labels nor the labels shifted by one")


def _takes_shift_labels(model: PreTrainedModel, head: nn.Module, labels: Tensor) -> bool:
    arguments = {"labels": labels, "shift_labels": labels.flip(-1)}
    try:
        inspect.signature(type(model).forward).bind_partial(model, **arguments)
    except TypeError:
        return False
    return torch.equal(_Probe(model, head).request_for(**arguments).target, arguments["shift_labels"][0])


class _Probe:
    """One forward of a hollow copy."""

    def __init__(self, model: PreTrainedModel, head: nn.Module) -> None:
        self.model = model
        self.head = head
        self.classes, self.width = shape_of(head)
        self.possible_biases: dict[str, Tensor] = {}
        self.bias_name: str | None = None
        self.requests: list[Request] = []

    def request_for(self, **arguments: Tensor) -> Request:
        tokens = torch.arange(1, len(_LABELS) + 1, device="cpu")[None]
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                self._hollow_copy(self.model, "").forward(input_ids=tokens, **arguments)
        except NotFusableError:
            raise
        except Exception as error:
            # What follows the cross entropy, such as a router's loss, may need outputs that the hollow backbone lacks.
            if not self.requests:
                raise NotFusableError(f"its forward could not be followed ({type(error).__name__}: {error})") from error
        if len(self.requests) != 1:
            raise NotFusableError(f"it takes {len(self.requests)} cross entropies of its head's output instead of one")
        return self.requests[0]

    def admit_bias(self, bias: Tensor) -> None:
        self.bias_name = next((name for name, tensor in self.possible_biases.items() if tensor is bias), None)
        if self.bias_name is None:
            raise NotFusableError("it adds a tensor to its logits that is none of its parameters or buffers")

    def answer(self, results: dict[str, Tensor], request: Request) -> Tensor:
        self.requests.append(request)
        return results["loss"].clone()

    def _run_head(self, input: Tensor) -> StandIn:
        shape = (*input.shape[:-1], self.classes)
        return StandIn({"loss": input.new_zeros(())}, self, shape, input.dtype, Scaling(), False)

    def _hollow_copy(self, module: nn.Module, prefix: str) -> nn.Module:
        """Only the modules on the way down to the head, and those without weights, still run their own forward."""
        # torch.compile's wrapper has no forward but the replaced one.
        module = _torch.uncompiled(module)
        twin = _torch.bare_copy(module)
        vars(twin).pop("forward", None)
        tables = _torch.tables_of(twin)
        for name, child in _torch.tables_of(module).children.items():
            tables.children[name] = None if child is None else self._hollow_copy(child, f"{prefix}{name}.")
        if module is self.head:
            vars(twin)["forward"] = self._run_head
        elif self.head in module.modules():
            tables.buffers.update({name: value.clone() for name, value in tables.buffers.items() if value is not None})
            self._mark_possible_biases(tables.buffers, prefix)
            self._mark_possible_biases(tables.parameters, prefix)
        elif isinstance(module, PreTrainedModel):
            vars(twin)["forward"] = lambda *args, **kwargs: _BackboneOutput(self.width)
        elif any(value is not None for value in (*tables.parameters.values(), *tables.buffers.values())):
            vars(twin)["forward"] = _pass_through
        return twin

    def _mark_possible_biases(self, tensors: dict[str, Any], prefix: str) -> None:
        """On the CPU a tensor stays the same object when the model moves it to the logits' device."""
        for name, tensor in tensors.items():
            # ZeRO-3 empties a parameter, and keeps its shape aside.
            if tensor is not None and math.prod(shape := getattr(tensor, "ds_shape", tensor.shape)) == self.classes:
                tensors[name] = self.possible_biases[prefix + name] = torch.zeros(shape, device="cpu")


def _pass_through(input: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, StandIn):
        raise NotFusableError("another layer follows its head")
    return input


class _BackboneOutput:
    """Any backbone's output, with hidden states and none of the optional fields."""

    def __init__(self, width: int) -> None:
        self.last_hidden_state = torch.zeros(1, len(_LABELS), width, device="cpu")

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
