"""Timelines whose buckets hold equal counts of one event, such as 10 million instructions, not equal times."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.timeline import Buckets, Tally
from pmuscope.durations import SECOND
from pmuscope.recording.slices import Floats, Ints

_ROUNDING = 1e-9  # of a step


def paced(stretches: Iterable[Buckets], event: int, step: float) -> Iterator[Buckets]:
    """Cut a fine timeline wherever `event`, over all groups, has counted another `step`. The rest comes last."""
    carried: list[Any] = [0.0] * len(Tally._fields)  # what the unfinished step holds of each array
    steps_so_far, start_ns = 0.0, 0
    for fine in stretches:
        tally = fine.tally
        if tally.unseen is None and np.ndim(carried[-1]):
            tally = tally._replace(unseen=np.zeros((2, *tally.counts.shape)))
        pace = _estimated(tally, event) * fine.evaluator.events[event].scale / step
        reached = steps_so_far + np.cumsum(pace)
        marks = np.arange(1, int(reached.max(initial=0) + _ROUNDING) + 1)
        crossing = np.searchsorted(reached, marks - _ROUNDING)
        beyond = ((reached[crossing] - marks) / pace[crossing]).clip(0, 1)
        steps_so_far += pace.sum() - len(marks)
        ends_ns = fine.time_ns[crossing] + np.rint((1 - beyond) * tally.seconds[crossing] * SECOND).astype(
            int
        )
        starts_ns = np.append(start_ns, ends_ns)
        pieces: list[Any] = [None] * len(tally)
        for field, array in enumerate(tally):
            if array is not None:
                cut = _cut(array, carried[field], crossing, beyond)
                pieces[field], carried[field] = cut[..., :-1], cut[..., -1:]
        start_ns = int(starts_ns[-1])
        if len(marks):
            yield replace(fine, time_ns=starts_ns[:-1], tally=Tally(*pieces))
    rest = Tally(*carried)._replace(unseen=carried[-1] if np.ndim(carried[-1]) else None)
    if rest.seconds.any() or not start_ns:
        yield replace(fine, time_ns=np.array([start_ns]), tally=rest)


def _estimated(tally: Tally, event: int) -> Floats:
    counts = tally.counts[event] + (0 if tally.unseen is None else tally.unseen[0, event])
    total: Floats = np.maximum(counts, 0).sum(axis=0)
    return total


def _cut(array: NDArray[Any], carried: Floats | float, crossing: Ints, beyond: Floats) -> Floats:
    """The sums along the last axis up to each mark, and after the last one."""
    running = np.cumsum(array, axis=-1, dtype=float)
    at_marks = running[..., crossing] - array[..., crossing] * beyond
    ends = np.concatenate([at_marks, array.sum(axis=-1, keepdims=True, dtype=float)], axis=-1)
    pieces: Floats = np.diff(ends, axis=-1, prepend=0)
    pieces[..., :1] += carried
    return pieces
