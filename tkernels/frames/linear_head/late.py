"""The late schedule, for any formula. Its forward adds up each row, and its backward has the upstream gradients."""

from tkernels.frames.linear_head.call import Call
from tkernels.frames.linear_head.held import Held
from tkernels.frames.linear_head.layer import Gradients
from tkernels.frames.linear_head.plan import Plan, Work, cover, rounds
from tkernels.frames.linear_head.pull_back import pull_back
from tkernels.frames.linear_head.scorer import Upstreams
from tkernels.frames.linear_head.state import State
from tkernels.frames.linear_head.sums import InputSums
from tkernels.frames.linear_head.tiles import Tiles
from tkernels.host.arguments import wide


def label_state(call: Call) -> State:
    if not call.replaces_labels:
        return State(None)
    state = State(call.layer.input.new_empty(call.tokens, dtype=wide(call.layer.dtype)))
    call.steps.start(call.layer, call.used, call.batch, state, None)
    return state


def forward(call: Call, work: Work, plan: Plan, grads: Gradients) -> Held:
    state, tiling = label_state(call), plan.forward
    tiles, slices = Tiles(call, tiling, plan.cast, state.logit), cover(call.classes, tiling.width)
    for sweep in range(work.sweeps if len(slices) > 1 else 1):
        for rows in cover(call.tokens, tiling.rows):
            for classes in slices:
                tile = tiles.build(rows, classes, is_first=classes.start == 0)
                for scorer in call.scorers:
                    if sweep < max(scorer.sweeps, 1):
                        scorer.read(tile, sweep)
    for scorer in call.scorers:
        scorer.finish()
    return Held(grads, call.scorers[0].saved, state, rooms=tiles.rooms if plan.keeps else None)


def backward(call: Call, work: Work, plan: Plan, held: Held, upstreams: Upstreams, grads: Gradients) -> None:
    assert held.state is not None
    scorer, tiling, all_rounds = call.scorers[0], plan.backward, rounds(work, plan.backward)
    scorer.saved, scales = held.saved, [None if x is None else call.whole_scale(x) for x in upstreams]
    tiles = Tiles(call, tiling, plan.cast, held.state.logit, grads.weight is not None, held.rooms)
    holds_all = len(all_rounds) > 1 and not tiling.is_whole
    input_sums = None if grads.input is None else InputSums(call, grads.input, tiling, holds_all)
    for sums in pull_back(
        call, tiles, tiling, all_rounds, lambda tile, out: scorer.write_grads(tile, scales, out), grads, input_sums
    ):
        sums.settle(call)
