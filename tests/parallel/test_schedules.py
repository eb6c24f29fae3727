import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpitrain.config import Layout
from mpitrain.parallel.partition import balanced_cuts
from mpitrain.parallel.schedules import SCHEDULES, Action, actions_of, last_kind
from mpitrain.parallel.simulator import DeadlockError, simulate

layouts = st.builds(
    Layout, pp=st.integers(1, 9), schedule=st.sampled_from(list(SCHEDULES)), interleave=st.integers(2, 4)
)


def schedule_of(layout, micros):
    return [actions_of(stage, layout, micros) for stage in range(layout.pp)]


@settings(max_examples=300)
@given(layouts, st.integers(1, 20), st.randoms(use_true_random=True))
def test_every_action_runs_once_without_deadlock(layout, micros, chance):
    schedule = schedule_of(layout, micros)
    kinds = {"forward", "backward", last_kind(layout)}
    expected = sorted(itertools.product(kinds, range(micros), range(layout.chunks)))
    assert sorted(action for actions in schedule for action in actions) == expected
    assert all(action.chunk % layout.pp == stage for stage, actions in enumerate(schedule) for action in actions)
    assert sorted(simulate(schedule, lambda _: chance.random(), lambda _: chance.random()).spans) == expected


@settings(max_examples=200)
@given(layouts, st.integers(1, 4))
def test_the_bubble_follows_its_formula(layout, rounds):
    stages, micros, per_stage = layout.pp, rounds * layout.pp, layout.chunks // layout.pp
    forward, backward, weights = 1.0, 1.25, 0.75
    deferred = last_kind(layout) == "weights"
    costs = {"forward": forward, "backward": backward + weights * (not deferred), "weights": weights}
    seconds = simulate(schedule_of(layout, micros), lambda action: costs[action.kind] / per_stage).seconds
    bubble = (stages - 1) * (forward + backward + (-weights if deferred else weights)) / per_stage
    assert seconds - micros * (forward + backward + weights) == pytest.approx(bubble, abs=1e-9)


@given(st.integers(2, 8), st.integers(1, 20))
def test_1f1b_holds_no_more_micro_batches_than_stages_remain(stages, micros):
    for stage, actions in enumerate(schedule_of(Layout(pp=stages), micros)):
        held = np.cumsum([1 if action.kind == "forward" else -1 for action in actions])
        assert held.max() == min(stages - stage, micros)


def test_the_simulator_finds_a_deadlock():
    first = [Action(kind, micro, 0) for micro in (0, 1) for kind in ("forward", "backward")]
    second = [Action(kind, micro, 1) for kind in ("forward", "backward") for micro in (0, 1)]
    with pytest.raises(DeadlockError, match="stage 0 waits"):
        simulate([first, second], lambda _: 1.0)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(1, 8))
def test_cuts_are_as_even_as_any(costs, chunks):
    def unevenness(cuts):
        return sum(sum(costs[start:stop]) ** 2 for start, stop in itertools.pairwise([0, *cuts, len(costs)]))

    chunks = min(chunks, len(costs))
    every = list(itertools.combinations(range(1, len(costs)), chunks - 1))
    assert balanced_cuts(costs, chunks) in every
    assert unevenness(balanced_cuts(costs, chunks)) == min(map(unevenness, every))
