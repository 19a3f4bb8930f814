"""Packing one PMU's events into the fewest sets that run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pmuscope.plan.model import CounterSet

type Fits = Callable[[CounterSet], bool]
_MISSES_PER_SET = 3  # failed trials after which a set counts as full


class Atom(NamedTuple):
    """Events that should count at the same time."""

    members: CounterSet
    weak: bool = True  # splitting it needs no mention


@dataclass
class Packing:
    sets: list[CounterSet]
    resident: CounterSet  # always on beside the sets: pinned by the user, or on dedicated counters
    split: list[CounterSet]  # groups that the user wrote and that did not fit
    unfit: CounterSet  # events that do not run even alone


def pack(atoms: Sequence[Atom], runs: Fits) -> Packing:
    """Pack `atoms`. Each set returned has passed `runs` together with the resident events."""

    def fits(members: CounterSet) -> bool:
        return runs(_leader_first(members))  # as it will be opened: top-down events run only behind `slots`

    resident: CounterSet = ()
    flexible = []
    for atom in atoms:
        if any("pinned" in member.encoding.flags for member in atom.members) and fits(
            resident + atom.members
        ):
            resident += atom.members
        else:
            flexible.append(atom)
    resident += _on_dedicated_counters(flexible, lambda members: fits(resident + members))
    packer = _Packer(_without(flexible, resident), lambda members: fits(resident + members))
    sets = list(iter(packer.next_set, ()))
    return Packing(
        [_leader_first(members) for members in sets], _leader_first(resident), packer.split, packer.unfit
    )


def _on_dedicated_counters(atoms: Sequence[Atom], fits: Fits) -> CounterSet:
    """The events that still fit when the general counters are full, and so need never be rotated."""
    candidates: list[CounterSet] = []
    for atom in atoms:
        if all(member.encoding.fixed for member in atom.members):
            candidates.append(atom.members)
        elif atom.weak:
            candidates += [(member,) for member in atom.members if member.encoding.fixed]
    if not candidates:
        return ()
    packer = _Packer(_without(atoms, sum(candidates, ())), fits)
    full = packer.next_set()
    if not packer.pending:
        return ()
    dedicated: CounterSet = ()
    for members in candidates:
        if fits(full + dedicated + members):
            dedicated += members
    return dedicated


def _without(atoms: Sequence[Atom], removed: CounterSet) -> list[Atom]:
    gone = {member.event for member in removed}
    kept = (Atom(tuple(one for one in atom.members if one.event not in gone), atom.weak) for atom in atoms)
    return [atom for atom in kept if atom.members]


def _leader_first(members: CounterSet) -> CounterSet:
    return tuple(sorted(members, key=lambda member: (not member.encoding.leads, member.event)))


class _Packer:
    """First fit, hardest first. Once the budget is known, a set normally takes one trial."""

    def __init__(self, atoms: Sequence[Atom], fits: Fits) -> None:
        self.pending = sorted(atoms, key=_difficulty)
        self.split: list[CounterSet] = []
        self.unfit: CounterSet = ()
        self._fits = fits
        self._budget = 1
        self._confirmations = 0

    def next_set(self) -> CounterSet:
        """The next set, or an empty one when no events are left."""
        while self.pending:
            chosen = self._fill_to_budget()
            while chosen and not self._fits(self._members(chosen)):
                chosen.pop()
            if not chosen:
                self._give_up_on(self.pending.pop(0))
                continue
            if len(self._members(chosen)) < self._budget or self._confirmations < 2:
                self._extend(chosen)
            members = self._members(chosen)
            self._confirmations = self._confirmations + 1 if len(members) <= self._budget else 0
            self._budget = max(self._budget, len(members))
            for index in sorted(chosen, reverse=True):
                del self.pending[index]
            return members
        return ()

    def _members(self, chosen: list[int]) -> CounterSet:
        return tuple(member for index in chosen for member in self.pending[index].members)

    def _fill_to_budget(self) -> list[int]:
        chosen, members = [0], self.pending[0].members
        for index in range(1, len(self.pending)):
            if len(members) >= self._budget:
                break
            more = members + self.pending[index].members
            if len(more) <= self._budget and constraints_allow(more):
                chosen.append(index)
                members = more
        return chosen

    def _extend(self, chosen: list[int]) -> None:
        """Try further atoms one at a time. After a miss, only smaller ones or a few of the last are worth it."""
        members = self._members(chosen)
        misses, smallest_miss = 0, len(self.pending[0].members) + 1
        last_few = len(self.pending) - _MISSES_PER_SET
        for index, atom in enumerate(self.pending):
            if misses >= _MISSES_PER_SET and index < last_few and len(atom.members) >= smallest_miss:
                continue
            if index in chosen or not constraints_allow(members + atom.members):
                continue
            if self._fits(members + atom.members):
                chosen.append(index)
                members += atom.members
            else:
                misses, smallest_miss = misses + 1, min(smallest_miss, len(atom.members))

    def _give_up_on(self, atom: Atom) -> None:
        if len(atom.members) == 1:
            self.unfit += atom.members
            return
        if not atom.weak:
            self.split.append(atom.members)
        self.pending[:0] = [Atom((member,)) for member in atom.members]


def _difficulty(atom: Atom) -> tuple[int, int]:
    return -len(atom.members), min(len(member.encoding.counters or range(64)) for member in atom.members)


def constraints_allow(members: CounterSet) -> bool:
    """Whether each event that is restricted to certain counters can have one to itself."""
    allowed = [one.counters for _, one in members if one.counters and not one.fixed]
    return len(allowed) < 2 or _can_match(tuple(allowed))


@functools.lru_cache(maxsize=4096)
def _can_match(allowed: tuple[frozenset[int], ...]) -> bool:
    holder: dict[int, int] = {}

    def assign(event: int, tried: set[int]) -> bool:
        for counter in allowed[event]:
            if counter not in tried:
                tried.add(counter)
                if counter not in holder or assign(holder[counter], tried):
                    holder[counter] = event
                    return True
        return False

    return all(assign(event, set()) for event in range(len(allowed)))
