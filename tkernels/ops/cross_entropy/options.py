from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """A class has mass weight * (on_target * y + spread), where y is one-hot or a probability."""

    dim: int
    ignore_index: int | None
    reduction: str
    divisor: float | None
    logit_scale: float
    softcap: float | None
    z_loss: float | None
    on_target: float
    spread: float | None
    # Takes the place of the five numbers above when only the device knows one. Their Nones still hold.
    dials: Tensor | None
    kernels: bool
    # The process group whose ranks hold the other classes. `sharding.py` says what labels are then.
    group: str | None = None

    @property
    def current(self) -> tuple[float | Tensor, ...]:
        """The five numbers, from wherever they are."""
        if self.dials is not None:
            return self.dials.unbind()
        return self.logit_scale, self.softcap or 1.0, self.z_loss or 0.0, self.on_target, self.spread or 0.0


class Batch(NamedTuple):
    """Logits, with what they are scored against."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    divisor_tensor: Tensor | None
    options: Options

    @property
    def classes(self) -> int:
        return self.logits.shape[self.options.dim]

    @property
    def rows(self) -> tuple[int, ...]:
        shape, dim = self.logits.shape, self.options.dim
        return (*shape[:dim], *shape[dim + 1 :])

    @property
    def labels(self) -> Tensor | None:
        return None if self.target.is_floating_point() else self.target

    @property
    def probabilities(self) -> Tensor | None:
        return self.target if self.target.is_floating_point() else None

    @property
    def must_count(self) -> bool:
        """Whether the divisor is the summed weight of the labels."""
        return self.options.divisor is None and self.divisor_tensor is None
