import random

import pytest

from pmuscope.events.model import Encoding
from pmuscope.plan.model import Member
from pmuscope.plan.packing import Atom, constraints_allow, pack


def member(number, **traits):
    return Member(number, Encoding(None, 4, number, **traits))


def singles(count, first=0, **traits):
    return [Atom((member(number, **traits),)) for number in range(first, first + count)]


def budget(general, trials=None):
    def fits(members):
        if trials is not None:
            trials.append(members)
        return sum(not one.encoding.fixed for one in members) <= general and constraints_allow(members)

    return fits


def test_a_set_takes_about_one_trial():
    trials = []
    assert [len(members) for members in pack(singles(240), budget(6, trials)).sets] == [6] * 40
    assert len(trials) < 65


def test_dedicated_counters_stay_on_beside_the_rotation():
    packing = pack(singles(2, fixed=True) + singles(12, 2), budget(4))
    assert [one.event for one in packing.resident] == [0, 1]
    assert [len(members) for members in packing.sets] == [4, 4, 4]


def test_restricted_events_are_spread_among_the_others():
    atoms = singles(12) + singles(4, 12, counters=frozenset({0}))
    assert [len(members) for members in pack(atoms, budget(4)).sets] == [4] * 4


def test_a_group_that_cannot_run_is_split_and_reported():
    group = tuple(member(number) for number in range(5))
    packing = pack([Atom(group, weak=False)], budget(4))
    assert packing.split == [group]
    assert sorted(map(len, packing.sets)) == [1, 4]


def test_an_event_that_never_runs_does_not_spoil_its_set():
    packing = pack(singles(9), lambda members: len(members) <= 4 and all(one.event != 5 for one in members))
    assert [one.event for one in packing.unfit] == [5]
    assert [len(members) for members in packing.sets] == [4, 4]


@pytest.mark.parametrize("seed", range(40))
def test_every_event_is_placed_once_and_groups_stay_whole(seed):
    rng, numbers = random.Random(seed), iter(range(1000))
    general = rng.randint(3, 8)
    atoms = [Atom(tuple(member(next(numbers)) for _ in range(rng.randint(1, 3))), False) for _ in range(40)]
    sets = pack(atoms, budget(general)).sets
    total = sum(len(atom.members) for atom in atoms)
    assert sorted(one.event for members in sets for one in members) == list(range(total))
    assert all(any(set(atom.members) <= set(members) for members in sets) for atom in atoms)
    assert max(map(len, sets)) <= general
    assert len(sets) <= 1.25 * total / general + 1
