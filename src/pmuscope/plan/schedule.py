"""The adaptive schedule: which set gets the counters next."""

import heapq
import random

import numpy as np
from numpy.typing import NDArray

_LEAST_SHARE = 0.35  # of an equal share, so that no set starves
_JITTER = 0.3
_MEMORY = 0.998  # per turn of a set
_PRIOR_TURNS = 4


class Schedule:
    """Shares turns so as to minimise the events' relative errors.

    An event's error comes from how much its count changes between one turn and the next, relative to its mean.
    Sets with rough events get more turns. Each set's turns are spread evenly, but with random jitter that
    accumulates, so that they cannot stay in step with a periodic program.
    """

    def __init__(self, sets: int, width: int, seed: int | None = None) -> None:
        self._random = random.Random(seed).random
        self._queue = [(index / sets, index) for index in range(sets)]
        self._stride = [1.0] * sets
        self._last = np.zeros((sets, width))
        self._turns = np.zeros(sets)
        self._sum = np.zeros((sets, width))
        self._change = np.zeros((sets, width))

    def next_set(self) -> int:
        due, index = self._queue[0]
        stride = self._stride[index] * (1 + _JITTER * (2 * self._random() - 1))
        heapq.heapreplace(self._queue, (due + stride, index))
        return index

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
        share = need ** (2 / 3) + 1e-9  # errors fall with the square root of the share
        self._stride = (1 / np.maximum(share / share.mean(), _LEAST_SHARE)).tolist()
