"""Turning running counts into differences, for many counters at once and from one batch to the next."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata.header import Header
from pmuscope.formats.perfdata.samples import Samples
from pmuscope.recording.slices import Ints


class Deltas:
    def __init__(self) -> None:
        self._latest: dict[Hashable, Ints] = {}

    def of(self, group: Hashable, keys: Sequence[NDArray[Any]], readings: Ints) -> Ints:
        """Each column of `readings` less the one before it with the same keys. A counter starts from 0."""
        order, firsts = sort_by(keys)
        ordered = readings[:, order]
        changes = np.diff(ordered, prepend=0)
        lasts = np.append(firsts[1:], len(order)) - 1
        for key, first, last in zip(
            distinct(keys, order[firsts]), firsts.tolist(), lasts.tolist(), strict=True
        ):
            changes[:, first] = ordered[:, first] - self._latest.get((group, key), 0)
            self._latest[group, key] = ordered[:, last].copy()
        result = np.empty_like(changes)
        result[:, order] = changes
        return result


def sort_by(keys: Sequence[NDArray[Any]]) -> tuple[Ints, Ints]:
    """A stable order that brings rows with equal keys together, and where each such run begins in it."""
    order = np.lexsort(keys)
    changes = np.zeros(len(order), bool)
    changes[:1] = True
    for key in keys:
        ordered = key[order]
        changes[1:] |= ordered[1:] != ordered[:-1]
    return order, np.flatnonzero(changes)


def channels_of(keys: Sequence[NDArray[Any]], channel: Callable[..., int]) -> Ints:
    """The channel of each row. `channel` is called once with each combination of keys that occurs."""
    order, firsts = sort_by(keys)
    found = [channel(*key) for key in distinct(keys, order[firsts])]
    channels = np.empty(len(order), np.int64)
    channels[order] = np.repeat(found, np.diff(firsts, append=len(order)))
    return channels


def distinct(keys: Sequence[NDArray[Any]], rows: Ints) -> list[tuple[int, ...]]:
    return list(zip(*(key[rows].tolist() for key in keys), strict=True))


def counter_keys(samples: Samples, header: Header) -> list[NDArray[Any]]:
    """What tells the counters behind these reads apart. An inherited group counts for each thread alone."""
    assert samples.reads
    threads = samples.column("tid") if header.events[samples.event[0]].attr.inherit else None
    return [samples.reads.counter] if threads is None else [samples.reads.counter, threads]
