"""The schedule of whole rows, for any formula. Its forward finds the gradients, and its backward only scales them."""

from torch import Tensor

from tkernels.frames.linear_head.call import Call
from tkernels.frames.linear_head.held import Held
from tkernels.frames.linear_head.late import label_state
from tkernels.frames.linear_head.layer import Gradients
from tkernels.frames.linear_head.plan import Plan, Work
from tkernels.frames.linear_head.pull_back import pull_back
from tkernels.frames.linear_head.scorer import Tile
from tkernels.frames.linear_head.sums import InputSums, scale_input_grad
from tkernels.frames.linear_head.tiles import Tiles


def forward(call: Call, work: Work, plan: Plan, grads: Gradients) -> Held:
    state, scale, (scorer, *readers) = label_state(call), call.early_scale().expand(call.tokens), call.scorers

    def write_grads(tile: Tile, out: Tensor) -> None:
        for reader in readers:
            reader.read(tile)
        scorer.read_with_grads(tile, scale, out)

    tiles = Tiles(call, plan.forward, plan.cast, state.logit, cleared=grads.weight is not None)
    input_sums = None if grads.input is None else InputSums(call, grads.input, plan.forward, waits=True)
    one_round = [(slice(0, call.classes), plan.own)]
    (head_sums,) = pull_back(call, tiles, plan.forward, one_round, write_grads, grads, input_sums, waits=True)
    return Held(grads, scorer.saved, state, input_sums.factors if input_sums else None, head_sums)


def backward(call: Call, work: Work, plan: Plan, held: Held, upstream: Tensor, grads: Gradients) -> None:
    assert held.head_sums is not None
    scale = call.remaining_scale(upstream)
    if grads.input is not None:
        scale_input_grad(call, grads.input, held.input_factors, scale)
    held.head_sums.settle(call, scale)
