"""The adaptive schedule: which set gets the counters next."""

import bisect
import random

import numpy as np
from numpy.typing import NDArray

_LEAST_SHARE = 0.35  # of an equal share, so that no set starves
_GOLDEN_STEP = (5**0.5 - 1) / 2
_DRIFT = 0.002  # of the circle in one turn; it adds up as a random walk
_MEMORY = 0.998  # per turn of a set
_PRIOR_TURNS = 16
_FIRST_LESSON, _LONGEST_LESSON = 64, 512  # turns; a lesson costs as much as ten switches


class Schedule:
    """Shares turns so as to minimise the events' relative errors.

    An event's error comes from how much its count changes between one turn and the next, relative to its mean.
    Sets with rough events get more turns.

    Each set owns an arc of a circle, as long as its share, and a pointer moves on by the golden ratio at every
    turn. That spreads a set's turns evenly over time and over every phase of a periodic program, far better than
    chance would. A slight random drift breaks up the few periods that could keep step even with that.
    """

    def __init__(self, sets: int, width: int, seed: int | None = None) -> None:
        self.turns_per_lesson = _FIRST_LESSON
        self._random = random.Random(seed).random
        self._pointer = self._random() / sets - _GOLDEN_STEP  # the first turn is the first set's
        self._arc_ends = [index / sets for index in range(1, sets)]
        self._last = np.zeros((sets, width))
        self._turns = np.zeros(sets)
        self._sum = np.zeros((sets, width))
        self._change = np.zeros((sets, width))

    def next_set(self) -> int:
        self._pointer = (self._pointer + _GOLDEN_STEP) % 1
        return bisect.bisect(self._arc_ends, self._pointer)

    def learn(self, sets: NDArray[np.int64], counts: NDArray[np.float64]) -> None:
        """Take in turns, oldest first: the set of each, and its counts as [turn, event]."""
        order = np.argsort(sets, kind="stable")
        sets, counts = sets[order], counts[order]
        seen, first, turns = np.unique(sets, return_index=True, return_counts=True)
        previous = np.roll(counts, 1, axis=0)
        previous[first] = np.where(self._turns[seen, None] > 0, self._last[seen], counts[first])
        self._last[seen] = counts[first + turns - 1]
        kept = _MEMORY**turns
        self._turns[seen] = self._turns[seen] * kept + turns
        self._sum[seen] = self._sum[seen] * kept[:, None] + np.add.reduceat(counts, first)
        self._change[seen] = self._change[seen] * kept[:, None] + np.add.reduceat(
            (counts - previous) ** 2, first
        )

        roughness = np.sqrt(self._change * self._turns[:, None]) / np.maximum(self._sum, 1)
        need = roughness.sum(axis=1)
        need = (need * self._turns + need.mean() * _PRIOR_TURNS) / (self._turns + _PRIOR_TURNS)
        share = np.sqrt(need) + 1e-9  # less than in proportion: roughness is itself uncertain
        share = np.maximum(share / share.mean(), _LEAST_SHARE)
        self._arc_ends = (np.cumsum(share[:-1]) / share.sum()).tolist()
        self._pointer += _DRIFT * len(sets) ** 0.5 * (self._random() - 0.5)
        self.turns_per_lesson = min(self.turns_per_lesson + len(sets) // 4, _LONGEST_LESSON)
