"""The statistics of a linear layer's logits, by the schedules of `frames.linear_head`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tkernels.frames.linear_head.call import Setup
from tkernels.frames.linear_head.layer import NO_OTHER, Layer
from tkernels.frames.linear_head.operators import HeadOperators, Limits, Outcome
from tkernels.frames.linear_head.scorer import Scorer, Tile, Upstreams
from tkernels.frames.linear_head.state import Terms
from tkernels.frames.rows.batch import Batch, Common
from tkernels.launcher.layout import Number
from tkernels.ops.token_stats import reference
from tkernels.ops.token_stats.found import DIFFERENTIABLE, VALUES, Found, empty_found, wanted_values
from tkernels.ops.token_stats.options import Options, has_several_labels, options_for, tempered
from tkernels.ops.token_stats.passes import passes


class StatsScorer(Scorer):
    """If it `leads`, its values have fixed places, and one that is not wanted is [tokens, 0]."""

    def __init__(self, batch: Batch, saves: bool, leads: bool) -> None:
        self._batch, self._passes, self._stats = batch, passes(batch.common), list[Tensor]()
        self._found, options = empty_found(batch, saves), batch.options
        self._saved_names = [name for name in Found._fields[VALUES:] if getattr(self._found, name) is not None]
        self.sweeps, self.saved = int(batch.common.kernels), [getattr(self._found, x) for x in self._saved_names]
        self.values = wanted_values(self._found, options)
        if leads:
            self.values = [batch.logits.new_empty((*batch.rows, 0)) if x is None else x for x in self._found[:VALUES]]
        if options.log_prob and not (has_several_labels(batch) or options.row_max):
            self.terms, self.has_more = Terms(on_target=-1.0), any(options[1:VALUES])

    def read(self, tile: Tile, sweep: int = 0) -> None:
        part, found = tile.of(self._batch)._replace(other=tile.rounded), self._found.part(tile.rows)
        if tile.is_whole(self._batch):
            self._passes.forward(part, found)
        else:
            self._stats = self._stats or self._passes.empty_stats(self._batch)
            self._passes.add_stats(self._batch.part(tile.rows), found, part, self._stats[0][:, :, tile.rows])

    def finish(self) -> None:
        if self._stats:
            self._passes.merge(self._batch, self._found, self._stats)

    def write_grads(self, tile: Tile, upstreams: Upstreams, grads: Tensor) -> None:
        found = self._found._replace(**dict(zip(self._saved_names, self.saved, strict=True))).part(tile.rows)
        given: list[Any] = [None if x is None else x[tile.rows] for x in (*upstreams, None, None)[:DIFFERENTIABLE]]
        self._passes.tile_backward(self._batch.part(tile.rows), found, given, tile.of(self._batch), grads)

    def expression(self, batch: Batch, upstreams: Upstreams) -> list[Tensor]:
        return reference.differentiable_values(batch, upstreams)


def _scorers(batch: Batch, setup: Setup) -> list[Scorer]:
    return [StatsScorer(batch, any(setup.wanted), leads=True)]


_STATS = HeadOperators("linear_token_stats", Options, _scorers, lambda heaviest, *_: heaviest, DIFFERENTIABLE)


def stats_of(
    layer: Layer,
    target: Tensor | None,
    common: Common,
    options: Options,
    wide: bool,
    limits: Limits,
    used_in_loss: Sequence[str] | None = None,
) -> list[Tensor]:
    """The values that are wanted, for arguments that have been checked."""
    with_grad = options.log_prob, options.entropy, options.logsumexp
    if used_in_loss is None:
        # A wrong guess costs a frozen head one product, and a trained one two.
        is_frozen = not any(x is not None and x.requires_grad for x in (layer.weight, layer.bias))
        expects_one = is_frozen or not any(with_grad[1:])
    else:
        expects_one = tuple(used_in_loss) == ("log_prob",)
    has_one_label = target is not None and target.ndim < layer.input.ndim and not options.row_max
    outcome = Outcome(wide, with_grad[0] and has_one_label and expects_one, with_grad=with_grad)
    values = _STATS(layer, Batch(layer.input, target, None, 1.0, common, options), NO_OTHER, limits, outcome)
    return wanted_values(values, options)


def beside_a_loss(batch: Batch, names: Sequence[str], inverse_temperature: Number = 1.0) -> StatsScorer:
    common = tempered(batch.common, inverse_temperature)
    return StatsScorer(Batch(batch.logits, batch.target, None, 1.0, common, options_for(names)), False, leads=False)
