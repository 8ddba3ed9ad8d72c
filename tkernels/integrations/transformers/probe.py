"""Learn a model's recipe by running its forward on a hollow copy.

The copy computes nothing with the weights. So the model may be huge, sharded, on the meta device or in need of a GPU
that it is not on yet, and none of its state changes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tkernels.integrations.transformers.errors import NotFusableError
from tkernels.integrations.transformers.recipe import IGNORE_INDEX, Recipe
from tkernels.integrations.transformers.stand_in import Request, Scaling, StandIn

_TOKENS = 4


def learn_recipe(model: PreTrainedModel, head: nn.Linear) -> Recipe:
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise NotFusableError("its forward takes no labels")
    labels = torch.arange(1, _TOKENS + 1, device="cpu")[None]
    request = _request_of(model, head, labels=labels)
    if request.ignore_index != IGNORE_INDEX:
        raise NotFusableError(f"its loss ignores the label {request.ignore_index} instead of {IGNORE_INDEX}")
    for shifts_labels in (True, False):
        recipe = Recipe(request.scaling, shifts_labels)
        if torch.equal(request.target, recipe.target({"labels": labels}, IGNORE_INDEX)):
            return Recipe(request.scaling, shifts_labels, _takes_shift_labels(model, head, labels))
    raise NotFusableError("its targets are neither the labels nor the labels shifted by one")


def _takes_shift_labels(model: PreTrainedModel, head: nn.Linear, labels: Tensor) -> bool:
    arguments = {"labels": labels, "shift_labels": labels.flip(-1)}
    try:
        inspect.signature(type(model).forward).bind_partial(model, **arguments)
    except TypeError:
        return False
    return torch.equal(_request_of(model, head, **arguments).target, arguments["shift_labels"][0])


def _request_of(model: PreTrainedModel, head: nn.Linear, **arguments: Tensor) -> Request:
    requests: list[Request] = []

    def answer(loss: Tensor, request: Request) -> Tensor:
        requests.append(request)
        return loss.clone()

    def run_head(input: Tensor) -> StandIn:
        return StandIn(input.new_zeros(()), answer, (*input.shape[:-1], head.out_features), input.dtype, Scaling())

    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            _hollow_copy(model, head, run_head).forward(input_ids=arguments["labels"].clone(), **arguments)
    except NotFusableError:
        raise
    except Exception as error:
        # What follows the cross entropy, such as a router's loss, may need outputs that the hollow backbone lacks.
        if not requests:
            raise NotFusableError(f"its forward could not be followed ({type(error).__name__}: {error})") from error
    if len(requests) != 1:
        raise NotFusableError(f"it takes {len(requests)} cross entropies of its head's output instead of one")
    return requests[0]


def _hollow_copy(module: nn.Module, head: nn.Linear, run_head: Callable[[Tensor], StandIn]) -> nn.Module:
    """Only the modules on the way down to the head, and those without weights, still run their own forward."""
    # torch.compile's wrapper has no forward but the replaced one.
    module = module._modules.get("_orig_mod") or module
    twin = _bare_copy(module)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _hollow_copy(child, head, run_head)
    if module is head:
        vars(twin)["forward"] = run_head
    elif head in module.modules():
        twin._buffers = {name: None if value is None else value.clone() for name, value in module._buffers.items()}
    elif isinstance(module, PreTrainedModel):
        vars(twin)["forward"] = lambda *args, **kwargs: _BackboneOutput(head.in_features)
    elif module._parameters or module._buffers:
        vars(twin)["forward"] = _pass_through
    return twin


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
        self.last_hidden_state = torch.zeros(1, _TOKENS, width, device="cpu")

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
