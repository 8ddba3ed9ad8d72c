"""A linear head whose own call takes the loss, so that FSDP2, ZeRO-3 and tensor parallelism see that call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tkernels import distributed
from tkernels.host import arguments
from tkernels.ops.cross_entropy.linear import linear_cross_entropy
from tkernels.ops.token_stats.api import linear_token_stats
from tkernels.ops.token_stats.options import parse_stats
from tkernels.records import TokenStats

_OPTIONS = (
    "ignore_index",
    "reduction",
    "label_smoothing",
    "logit_scale",
    "softcap",
    "z_loss",
    "logits_dtype",
    "memory_budget",
    "skip_ignored",
    "stats",
)
_OPTIONS_OF_STATS = ("ignore_index", "logit_scale", "softcap", "logits_dtype", "memory_budget", "skip_ignored")


class LMHead(nn.Linear):
    """An `nn.Linear`, with the same state dict, whose call can also take the target.

    `head(input)` gives what `nn.Linear` does, without `logit_scale` or `softcap`. `head(input, target)` gives
    `tkernels.linear_cross_entropy`, and builds no logits. It works under `fully_shard`, `ColwiseParallel` and both.

    The options are those of `LinearCrossEntropyLoss`, whose `weight` is `class_weight` here. That is for all the
    classes. It is not in the state dict, and follows the input to its device.

    Example:
        >>> head = tk.nn.LMHead(16, 4)
        >>> head(torch.zeros(2, 5, 16)).shape
        torch.Size([2, 5, 4])
        >>> head(torch.zeros(2, 5, 16), torch.zeros(2, 5, dtype=torch.long)).detach()
        tensor(1.3863)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        class_weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        logits_dtype: torch.dtype | None = None,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
        stats: Sequence[str] = (),
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        if class_weight is not None:
            arguments.require_tensor("class_weight", class_weight, arguments.FLOATS)
            if class_weight.shape != (out_features,):
                raise ValueError(f"class_weight must have shape [{out_features}]; got {list(class_weight.shape)}")
        # `to_empty` would wipe a buffer, and one that is not in the state dict would never be loaded again.
        self.class_weight = class_weight
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.logits_dtype = logits_dtype
        self.memory_budget = memory_budget
        self.skip_ignored = arguments.flag("skip_ignored", skip_ignored)
        self.stats = parse_stats(stats)
        self._check_options()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A head with the very parameters of `linear`, so that ties and optimizers hold. Hooks are not taken over.

        Call it before the model is sharded. `options` are the constructor's, from `class_weight` on.
        """
        if not isinstance(linear, nn.Linear) or type(linear).forward not in (nn.Linear.forward, LMHead.forward):
            kind = type(linear)
            raise TypeError(f"linear must be a plain torch.nn.Linear; got a {kind.__module__}.{kind.__name__}")
        if type(linear.weight) is not nn.Parameter:
            raise ValueError(
                f"linear.weight must be a plain Parameter; got a {type(linear.weight).__name__}. Call from_linear"
                " before the head is sharded, quantised or parametrised"
            )
        head = cls(linear.in_features, linear.out_features, device="meta", **options)
        head.weight = linear.weight
        head.bias = linear.bias
        return head.train(linear.training)

    def __call__(
        self,
        input: Tensor,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
        token_weight: Tensor | None = None,
    ) -> Any:
        if target is None and normalizer is None and token_weight is None:
            return super().__call__(input)
        output = super().__call__(input, target=_Sealed(target, normalizer, token_weight))
        return output.value if isinstance(output, _Whole) else output

    def forward(
        self,
        input: Tensor,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
        token_weight: Tensor | None = None,
    ) -> Any:
        if isinstance(target, _Sealed):
            loss = self._loss(input, target.target, target.normalizer, target.token_weight)
            return _Whole(loss) if is_dtensor(self.weight) else loss
        if target is None and normalizer is None and token_weight is None:
            return super().forward(input)
        return self._loss(input, target, normalizer, token_weight)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{name}={value!r}" for name, value in self._options().items())])

    def _loss(
        self, input: Tensor, target: Tensor | None, normalizer: float | Tensor | None, token_weight: Tensor | None
    ) -> Any:
        if target is None:
            raise ValueError("normalizer and token_weight need a target; got target=None")
        head = local_head(input, self.weight, self.bias)
        if self.class_weight is not None and self.class_weight.device != input.device and not input.is_meta:
            self.class_weight = self.class_weight.to(input.device)
        return head.cross_entropy(
            target, weight=self.class_weight, token_weight=token_weight, normalizer=normalizer, **self._options()
        )

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _check_options(self) -> None:
        """Raise now what the first step would, by a step without tokens."""
        # The matmuls' type is not known yet, so any float will do for the logits.
        is_float = isinstance(self.logits_dtype, torch.dtype) and self.logits_dtype.is_floating_point
        options = self._options() | {"logits_dtype": None} if is_float else self._options()
        weight = torch.zeros(1, 1, device="cpu")
        linear_cross_entropy(weight[:0], weight, torch.zeros(0, dtype=torch.long, device="cpu"), **options)


class _Sealed:
    """Carries a call's other arguments past the hooks, as a keyword and in a class that they do not look into.

    ColwiseParallel drops every positional argument but the first, and FSDP2 rounds float tensors to its `param_dtype`.
    """

    def __init__(self, target: Tensor | None, normalizer: float | Tensor | None, token_weight: Tensor | None) -> None:
        self.target = target
        self.normalizer = normalizer
        self.token_weight = token_weight


class _Whole(NamedTuple):
    """A result that every rank has in full. ColwiseParallel's hook takes it for logits, and finds nothing to move.

    It is a tuple so that FSDP2 finds the loss inside, and gathers the weight for its backward.
    """

    value: Any

    @property
    def placements(self) -> tuple[()]:
        return ()

    def redistribute(self, *args: object, **kwargs: object) -> Self:
        return self

    def to_local(self) -> Self:
        return self


class LocalHead(NamedTuple):
    """The plain tensors of one call of a head. With a `group`, they are this rank's classes, from `class_offset` on."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    group: "dist.ProcessGroup | None" = None
    class_offset: int = 0

    def cross_entropy(
        self, target: Tensor, *, weight: Tensor | None = None, stats: Sequence[str] = (), **options: Any
    ) -> Any:
        """As `linear_cross_entropy`. `weight` is for the classes of all ranks."""
        given = {"linear_bias": self.bias, **options}
        if self.group is None:
            return linear_cross_entropy(self.input, self.weight, target, weight=weight, stats=stats, **given)
        if weight is not None:
            weight = whole_tensor(weight)[self.class_offset : self.class_offset + self.weight.shape[0]]
        loss = distributed.linear_cross_entropy(
            self.input, self.weight, target, class_offset=self.class_offset, group=self.group, weight=weight, **given
        )
        if not stats:
            return loss
        shared = {name: options[name] for name in _OPTIONS_OF_STATS if name in options}
        with torch.no_grad():
            return loss, self.token_stats(target, stats=stats, **shared)

    def token_stats(self, target: Tensor, *, used_in_loss: Sequence[str] | None = None, **options: Any) -> TokenStats:
        """As `linear_token_stats`."""
        given = {"linear_bias": self.bias, **options}
        if self.group is None:
            return linear_token_stats(self.input, self.weight, target, used_in_loss=used_in_loss, **given)
        return distributed.linear_token_stats(
            self.input, self.weight, target, class_offset=self.class_offset, group=self.group, **given
        )


def local_head(input: Any, weight: Any, bias: Any) -> LocalHead:
    """For use inside the head's call. FSDP2 has gathered its shards by then, so a DTensor is tensor-parallel."""
    if not is_dtensor(weight):
        return LocalHead(input, weight, bias)
    mesh = weight.device_mesh
    # Shards of FSDP2 look just like ColwiseParallel's, but their ranks have different batches.
    if not is_dtensor(input) or input.device_mesh != mesh:
        raise ValueError(
            "the head's weight is a DTensor, and its input is not one on the same mesh. Under FSDP2, call the head"
            " inside the forward of the module that was given to fully_shard, or give it the head too. For tensor"
            " parallelism, use ColwiseParallel"
        )
    _require_split_by_class("weight", weight)
    if bias is not None:
        _require_split_by_class("bias", bias)
    classes = weight.shape[0]
    # DTensor cuts as torch.chunk does, so the last ranks may have fewer classes, or none.
    class_offset = min(mesh.get_local_rank() * -(-classes // mesh.size()), classes)
    local_bias = None if bias is None else bias.to_local()
    return LocalHead(whole_tensor(input), weight.to_local(), local_bias, mesh.get_group(), class_offset)


def is_dtensor(value: object) -> bool:
    """By name, as importing the class would slow down `import tkernels`."""
    return type(value).__name__ == "DTensor"


def whole_tensor(tensor: Any) -> Tensor:
    """For a tensor of which every rank will find the whole gradient."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    # The result of an asynchronous collective has no memory of its own for a kernel to read.
    return whole.clone() if type(whole).__name__ == "AsyncCollectiveTensor" else whole


def _require_split_by_class(name: str, parameter: Any) -> None:
    placements: tuple[Any, ...] = parameter.placements if is_dtensor(parameter) else ()
    if len(placements) != 1 or type(placements[0]).__name__ != "Shard" or placements[0].dim != 0:
        raise ValueError(
            f"a tensor-parallel head's {name} must have the placements (Shard(dim=0),), as ColwiseParallel gives it;"
            f" got {placements or 'a plain tensor'}"
        )
