"""The slice: what one set of events counted on one channel over one short span."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Ints = NDArray[np.int64]
type Floats = NDArray[np.float64]


class Flag(enum.IntFlag):
    """Why a slice deserves less trust."""

    LOST = 1  # records were dropped inside the span, so it is longer than planned
    THROTTLED = 2  # the kernel stopped the counters for part of the span
    SUSPECT = 4  # someone else may have used the same counters
    OFFLINE = 8  # the unit was away, so its unobserved time is not estimated


PER_SLICE_FIELDS = (
    "channel",
    "start_ns",
    "end_ns",
    "enabled_ns",
    "running_ns",
    "gap_at_ns",
    "gap_ns",
    "flags",
)


@dataclass(slots=True)
class Slices:
    """A block of slices of one set, as columns, ordered by channel and then by time.

    `enabled_ns` is the time in the span during which there was something to count: all of it on a CPU,
    the time on a CPU for a task. `running_ns` is the part of that for which the set had counters.
    Analysis estimates the rest, so a source accounts for all of a channel's time: where it saw nothing,
    it gives a slice with `running_ns` 0 and zero values.

    The unobserved stretch begins `gap_at_ns` into the span and lasts `gap_ns`, in wall time. `gap_ns` 0
    on a partly observed slice means that the position is unknown.

    On a channel with a `region`, `enabled_ns` and `running_ns` count executions, not time. A slice is one
    execution, after a gap that holds those which its set did not see.
    """

    set_id: int  # index into Layout.sets
    channel: Ints  # index into Layout.channels
    start_ns: Ints
    end_ns: Ints
    enabled_ns: Ints
    running_ns: Ints
    gap_at_ns: Ints
    gap_ns: Ints
    flags: Ints
    values: NDArray[Any]  # [event in the set, slice]: raw int64, or float64 where a device gives reals

    @classmethod
    def build(
        cls,
        set_id: int,
        channel: ArrayLike,
        start_ns: ArrayLike,
        end_ns: ArrayLike,
        values: NDArray[Any],
        *,
        enabled_ns: ArrayLike | None = None,
        running_ns: ArrayLike | None = None,
        gap_at_ns: ArrayLike = 0,
        gap_ns: ArrayLike = 0,
        flags: ArrayLike = 0,
    ) -> Slices:
        """Make a block from columns or scalars; by default, every span was observed whole.

        Each channel's slices must be in time order. Channels may be interleaved.
        """
        enabled = np.subtract(end_ns, start_ns) if enabled_ns is None else enabled_ns
        running = enabled if running_ns is None else running_ns
        given = (channel, start_ns, end_ns, enabled, running, gap_at_ns, gap_ns, flags)
        count = values.shape[1]
        columns: list[Any] = [
            np.asarray(column, np.int64) if np.ndim(column) else np.full(count, column, np.int64)
            for column in given
        ]
        return cls(set_id, *[*columns, values]).by_channel()

    @classmethod
    def join(cls, blocks: Sequence[Slices]) -> Slices:
        """Join consecutive blocks of one set."""
        if len(blocks) == 1:
            return blocks[0]
        names = (*PER_SLICE_FIELDS, "values")
        columns = [np.concatenate([getattr(block, name) for block in blocks], axis=-1) for name in names]
        return cls(blocks[0].set_id, *columns).by_channel()

    def __len__(self) -> int:
        return len(self.channel)

    def take(self, rows: NDArray[Any] | slice) -> Slices:
        """The slices that an index array, mask or range selects."""
        columns = [getattr(self, name)[..., rows] for name in (*PER_SLICE_FIELDS, "values")]
        return Slices(self.set_id, *columns)

    def by_channel(self) -> Slices:
        if (self.channel[1:] >= self.channel[:-1]).all():
            return self
        order = np.argsort(self.channel, kind="stable")  # np.take is several times faster than indexing
        columns = [getattr(self, name).take(order, axis=-1) for name in (*PER_SLICE_FIELDS, "values")]
        return Slices(self.set_id, *columns)


def run_starts(keys: NDArray[Any]) -> Ints:
    """The index at which each run of equal keys begins."""
    changes = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=changes[1:])
    return np.flatnonzero(changes)
