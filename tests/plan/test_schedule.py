import numpy as np
import pytest

from pmuscope.plan.schedule import Schedule


def play(schedule, counts_of):
    turns = []
    while len(turns) < 12_800:
        sets = np.array([schedule.next_set() for _ in range(schedule.turns_per_lesson)])
        schedule.learn(sets, counts_of(sets)[:, None].astype(float))
        turns += sets.tolist()
    return np.array(turns)


def test_a_rough_set_gets_more_turns_and_none_starves():
    rng = np.random.default_rng(0)
    turns = play(
        Schedule(8, 1, seed=0), lambda sets: np.where(sets == 3, rng.integers(0, 2, len(sets)) * 200, 100)
    )
    shares = np.bincount(turns) / len(turns)
    assert shares[3] > 2 / 8
    assert shares.min() > 0.25 / 8
    assert max(np.diff(np.flatnonzero(turns == index)).max() for index in range(8)) < 100


@pytest.mark.parametrize("period", [2, 3, 4, 5, 8, 13, 16, 21, 40])
def test_each_set_sees_every_phase_of_a_periodic_program(period):
    turns = play(Schedule(4, 1, seed=period), lambda sets: np.full(len(sets), 100))
    for index in range(4):
        phases = np.bincount(np.flatnonzero(turns == index) % period, minlength=period)
        assert phases.min() > 0.7 * phases.mean()


@pytest.mark.parametrize("seed", range(20))
def test_the_first_turn_is_the_set_that_starts_enabled(seed):
    assert Schedule(7, 1, seed).next_set() == 0
