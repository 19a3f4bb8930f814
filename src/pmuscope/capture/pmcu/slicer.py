"""From a PMCU's subsamples to slices."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.pmcu.stream import StreamHeader
from pmuscope.errors import PmuscopeError
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Ints, Slices

MOST_TASK_CHANNELS = 1 << 18
_STAGED_ROWS = 256


class Slicer:
    """Slices one unit's stream, a piece at a time.

    `events` has the layout's index for each of the header's events, and None for padding. `cycles` is that of
    the cycle counter, if it is wanted. `channels` has one for each CPU slot that is wanted.
    """

    def __init__(
        self,
        layout: Layout,
        header: StreamHeader,
        events: Sequence[int | None],
        cycles: int | None,
        channels: Mapping[int, int],
        period_ns: int,
        start_ns: int,
    ) -> None:
        self._layout, self._period_ns = layout, period_ns
        ordered = sorted(
            (channels[slot], at) for at, slot in enumerate(header.slot_order) if slot in channels
        )
        self._channels = np.array([channel for channel, _ in ordered], np.int64)
        self.cpus = len(ordered)
        self._positions = _as_index([position for _, position in ordered])
        self._turns: list[_Turn] = []
        for phase in range(header.subsamples):
            own = events[phase * header.counters : (phase + 1) * header.counters]
            if used := {row: event for row, event in enumerate(own) if event is not None}:
                turn = slice(phase, None, header.subsamples)
                self._turns.append(_Turn(layout, list(used.values()), turn, _as_index(list(used)), start_ns))
        if cycles is not None:
            self._turns.append(_Turn(layout, [cycles], slice(None), None, start_ns))
        self._channel_column = functools.lru_cache(2)(self._channels.repeat)
        self._task_channel = functools.cache(self._add_task_channel)
        self._last_tasks: Ints = np.zeros((len(self._channels), 1), np.int64)

    def slices(
        self, subsamples: NDArray[np.void], ends_ns: Ints, flags: Ints | None = None, *, by_task: bool
    ) -> Iterator[Slices]:
        """The blocks for subsamples that begin a sample and ended at `ends_ns`.

        A set's slice runs from the end of its last turn to the end of this one. With `by_task`, each block
        is followed by the same slices on channels that name the task which the CPU was running.
        """
        tasks = self._task_channels(subsamples) if by_task else None
        for turn in self._turns:
            ends = ends_ns[turn.subsamples]
            if not len(ends):
                continue
            own = subsamples[turn.subsamples]
            counts = own["cycles"][:, None] if turn.rows is None else own["counts"][:, turn.rows]
            values = _transposed(counts[:, :, self._positions]).reshape(counts.shape[1], -1)
            own_flags = 0 if flags is None else flags[turn.subsamples]
            block = self._block(turn, ends, values, self._period_ns, own_flags)
            yield block
            if tasks is not None:
                yield replace(block, channel=tasks[:, turn.subsamples].ravel()).by_channel()

    def close(self, end_ns: int, *, by_task: bool) -> Iterator[Slices]:
        """The unobserved time between each set's last turn and the end of the run."""
        for turn in self._turns:
            if turn.seen_to_ns < end_ns:
                zeros = np.zeros((len(self._layout.sets[turn.set_id]), len(self._channels)), np.int64)
                block = self._block(turn, np.array([end_ns]), zeros, 0, 0)
                yield block
                if by_task and self._last_tasks.any():
                    yield replace(block, channel=self._last_tasks[:, -1]).by_channel()

    def _block(self, turn: _Turn, ends: Ints, values: Ints, running_ns: int, flags: Ints | int) -> Slices:
        starts = np.append(turn.seen_to_ns, ends[:-1])
        turn.seen_to_ns = int(ends[-1])
        spans = ends - starts
        span = int(spans[0]) if (spans == spans[0]).all() else spans

        def column(per_turn: Ints | int) -> Ints:
            if isinstance(per_turn, int):  # most are constant, and then cost no memory
                return np.ndarray(values.shape[1], np.int64, np.int64(per_turn).tobytes(), strides=0)
            return np.tile(per_turn, len(self._channels))

        columns = (starts, ends, span, running_ns, 0, span - running_ns, flags)
        return Slices(turn.set_id, self._channel_column(len(ends)), *[*map(column, columns), values])

    def _task_channels(self, subsamples: NDArray[np.void]) -> Ints:
        """As [CPU, subsample]. Which of the two context ids holds the task depends on the kernel's level."""
        first, second = subsamples["contexts"][:, :, self._positions].transpose(1, 2, 0)
        pairs = self._channels[:, None] << 32 | np.where(second, second, first)
        distinct, inverse = np.unique(pairs, return_inverse=True)
        channels = np.array(list(map(self._task_channel, distinct.tolist())), np.int64)
        self._last_tasks = channels[inverse].reshape(pairs.shape)
        return self._last_tasks

    def _add_task_channel(self, pair: int) -> int:
        if len(self._layout.channels) > MOST_TASK_CHANNELS:
            raise PmuscopeError(f"The context ids make over {MOST_TASK_CHANNELS:,} pairs of CPU and task.")
        parent, task = divmod(pair, 1 << 32)
        return self._layout.channel(**self._layout.channels[parent], pid=task, thread=task, restates=parent)


class _Turn:
    """A set, the subsamples that hold it, and its rows in them; None for the cycle counter."""

    def __init__(
        self, layout: Layout, events: list[int], subsamples: slice, rows: Any, start_ns: int
    ) -> None:
        known = tuple(events) in layout.sets
        self.set_id = layout.sets.index(tuple(events)) if known else layout.add_set(events)
        self.subsamples, self.rows, self.seen_to_ns = subsamples, rows, start_ns


def _as_index(indexes: list[int]) -> Any:
    """A slice where that is the same, because it selects without copying."""
    return slice(len(indexes)) if indexes == list(range(len(indexes))) else np.array(indexes)


def _transposed(counts: Ints) -> Ints:
    """A copy of [subsample, event, CPU] as [event and CPU, subsample].

    Rows that lie a multiple of 1 KiB apart compete for the same few lines of cache, so they are first copied,
    a few at a time, to rows of an odd length.
    """
    width = counts[0].size
    result = np.empty((width, len(counts)), np.int64)
    staging = np.empty((_STAGED_ROWS, width + 1), np.int64)[:, :width]
    for first in range(0, len(counts), _STAGED_ROWS):
        rows = counts[first : first + _STAGED_ROWS].reshape(-1, width)
        staging[: len(rows)] = rows
        result[:, first : first + len(rows)] = staging[: len(rows)].T
    return result
