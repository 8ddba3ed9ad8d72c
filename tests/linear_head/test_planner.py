"""Plans share bytes. In none of thousands may a step write over what is still to be read."""

import itertools
import random

import pytest

from tkernels.templates.linear_head import planner
from tkernels.templates.linear_head.plan import ALIGNMENT, GRAD_IN_FORWARD, Wanted, Work, length, rounds, store_bytes


def any_work(draw):
    itemsize, grad_size = draw.choice([(2, 2), (2, 2), (2, 4), (4, 4), (8, 8)])
    hidden = draw.choice([1, 7, 24, 128, 896, 1000, 4096, 8192])
    sizes = int(2 ** draw.uniform(0, 17)), hidden, int(2 ** draw.uniform(0, 18.5))
    work = Work(*sizes, Wanted(draw.random() < 0.9, draw.random() < 0.8, draw.random() < 0.2), itemsize, grad_size)
    return work._replace(
        cast_bytes=hidden * itemsize * (grad_size != itemsize),
        is_summed=draw.random() < 0.6,
        is_cross_entropy=draw.random() < 0.8,
        is_sharded=draw.random() < 0.1,
        lends=draw.random() < 0.9,
    )


def overlap(first, second):
    return max(first.start, second.start) < min(first.stop, second.stop)


def assert_apart(spans, size):
    assert all(0 <= span.start <= span.stop <= size and span.start % ALIGNMENT == 0 for span in spans)
    assert not any(itertools.starmap(overlap, itertools.pairwise(sorted(spans, key=lambda span: span.start))))


def check_early(work, plan):
    of_class, rows = work.grad_size * work.hidden, min(plan.forward.rows, work.tokens) if plan.adds else work.tokens
    assert [x.classes.start for x in plan.stores] == [0, *[x.classes.stop for x in plan.stores]][:-1]
    spans = [
        None if offset is None else range(offset, offset + store_bytes(work, rows, length(classes)))
        for classes, offset in plan.stores
    ]
    borrowed = [*filter(None, spans)]
    if plan.adds:
        borrowed.append(range(plan.own * work.sum_size * work.hidden * work.wanted.weight * work.lends))
    elif plan.states_offset is not None:
        borrowed.append(range(plan.states_offset, plan.states_offset + work.tokens * work.hidden * work.itemsize))
    assert_apart(borrowed, work.lent_bytes)
    if not plan.adds and plan.stores:
        # A store's product writes its classes' gradient, while it, all later ones and the states are still needed.
        starts = [span.start if span else work.grad_bytes for span in spans]
        starts.append(work.grad_bytes if plan.states_offset is None else plan.states_offset)
        for index, (classes, _) in enumerate(plan.stores):
            assert classes.stop * of_class * work.wanted.weight <= min(starts[index:])


@pytest.mark.parametrize("seed", range(4))
def test_live_buffers_never_overlap(seed):
    draw, seen = random.Random(seed), set()
    for _ in range(1000):
        work = any_work(draw)
        plan = planner.choose(work, int(2 ** draw.uniform(18, 32)))
        seen.add((plan.schedule, plan.adds, plan.keeps, plan.states_offset is None))
        if plan.schedule == GRAD_IN_FORWARD:
            check_early(work, plan)
        first = plan.stored
        for classes, own in rounds(work, plan.backward, first) if plan.schedule != "whole_rows" else []:
            assert (classes.start, own <= length(classes)) == (first, True)
            if work.class_sum_bytes and work.tokens > plan.backward.rows:
                assert own * work.sum_size <= (work.classes - first) * work.grad_size * work.lends
                assert length(classes) - own <= plan.backward.summed
            first = classes.stop
        assert plan.schedule == "whole_rows" or first == work.classes
    assert len(seen) == 6


def test_ranks_take_the_same_chunks_whatever_their_classes_and_layouts():
    draw = random.Random(0)
    for _ in range(300):
        work, budget = any_work(draw)._replace(is_sharded=True), int(2 ** draw.uniform(18, 32))
        others = [work._replace(classes=count) for count in (0, 999, 70000)]
        others += [work._replace(staged_bytes=work.hidden * work.itemsize, stages_input=True)]
        others += [work._replace(wanted=Wanted(True, False, False))] * any(work.wanted)
        plans = [planner.choose(each, budget) for each in (work, *others)]
        assert len({(plan.schedule, plan.forward.rows, plan.backward.rows) for plan in plans}) == 1
