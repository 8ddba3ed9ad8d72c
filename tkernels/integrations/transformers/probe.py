"""Learn a model's recipe by running its forward on a hollow copy.

The copy computes nothing with the weights. So the model may be huge, sharded, on the meta device or in need of a GPU
that it is not on yet, and none of its state changes.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.head import shape_of
from tkernels.integrations.transformers.recipe import IGNORE_INDEX, Recipe
from tkernels.integrations.transformers.stand_in import Request, Scaling, StandIn

# The ignored one shows whether the model drops such tokens before its head.
_LABELS = (1, 2, IGNORE_INDEX, 3, 4)


def learn_recipe(model: PreTrainedModel, head: nn.Module) -> Recipe:
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise NotFusableError("its forward takes no labels")
    labels = torch.tensor([_LABELS], device="cpu")
    probe = _Probe(model, head)
    request = probe.request_for(labels=labels)
    if request.ignore_index != IGNORE_INDEX:
        raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {IGNORE_INDEX}")
    bias_name = probe.bias_name if request.has_later_bias else None
    for shifts_labels, drops_ignored in ((True, False), (False, False), (False, True)):
        recipe = Recipe(request.scaling, shifts_labels, drops_ignored=drops_ignored, bias_name=bias_name)
        if torch.equal(request.target, recipe.target({"labels": labels}, IGNORE_INDEX, len(_LABELS) - 1)):
            recipe.takes_shift_labels = _takes_shift_labels(model, head, labels)
            return recipe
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

    def answer(self, loss: Tensor, request: Request) -> Tensor:
        self.requests.append(request)
        return loss.clone()

    def _run_head(self, input: Tensor) -> StandIn:
        return StandIn(input.new_zeros(()), self, (*input.shape[:-1], self.classes), input.dtype, Scaling(), False)

    def _hollow_copy(self, module: nn.Module, prefix: str) -> nn.Module:
        """Only the modules on the way down to the head, and those without weights, still run their own forward."""
        # torch.compile's wrapper has no forward but the replaced one.
        module = module._modules.get("_orig_mod") or module
        twin = _bare_copy(module)
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._hollow_copy(child, f"{prefix}{name}.")
        if module is self.head:
            vars(twin)["forward"] = self._run_head
        elif self.head in module.modules():
            twin._buffers = {name: None if value is None else value.clone() for name, value in module._buffers.items()}
            self._mark_possible_biases(twin._buffers, prefix)
            self._mark_possible_biases(twin._parameters, prefix)
        elif isinstance(module, PreTrainedModel):
            vars(twin)["forward"] = lambda *args, **kwargs: _BackboneOutput(self.width)
        elif any(value is not None for value in (*module._parameters.values(), *module._buffers.values())):
            vars(twin)["forward"] = _pass_through
        return twin

    def _mark_possible_biases(self, tensors: dict[str, Any], prefix: str) -> None:
        """On the CPU a tensor stays the same object when the model moves it to the logits' device."""
        for name, tensor in tensors.items():
            # ZeRO-3 empties a parameter, and keeps its shape aside.
            if tensor is not None and math.prod(shape := getattr(tensor, "ds_shape", tensor.shape)) == self.classes:
                tensors[name] = self.possible_biases[prefix + name] = torch.zeros(shape, device="cpu")


def _bare_copy(module: nn.Module) -> nn.Module:
    """A shallow copy in training mode, without children, hooks or a replaced forward."""
    twin = object.__new__(type(module))
    fresh = {**vars(nn.Module()), "_parameters": dict(module._parameters), "_buffers": dict(module._buffers)}
    vars(twin).update({**vars(module), **fresh, "_compiled_call_impl": None})
    vars(twin).pop("forward", None)
    return twin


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
