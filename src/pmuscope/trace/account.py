"""The loss account of a recording: what each stretch of the run delivered, and what is known to be lost."""

import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmuscope.recording.slices import Ints

# A stretch ends at a poll, or wherever else trace or news of a loss arrives. Times count from the start.
_STRETCH = np.dtype([(name, "i8") for name in ("end_ns", "bytes", "largest", "wraps", "faults", "blind_ns")])
_NOT_A_POLL = -1
_TENTHS = 10


@dataclass
class Harvest:
    """What the rings held when they were drained."""

    bytes: int = 0
    largest: int = 0  # block
    wraps: int = 0  # blocks flagged TRUNCATED: the sink wrapped, or the ring was full
    failed_starts: int = 0  # empty blocks flagged TRUNCATED
    gaps: int = 0  # blocks flagged PARTIAL or COLLISION
    lost_records: int = 0

    def add(self, other: Harvest) -> None:
        for name, value in vars(other).items():
            mine = getattr(self, name)
            setattr(self, name, max(mine, value) if name == "largest" else mine + value)


class Account:
    def __init__(self, buffer_bytes: int) -> None:
        self.buffer_bytes = buffer_bytes
        self.total = Harvest()
        self._rows = array.array("q")

    def enter(self, end_ns: int, harvest: Harvest, blind_ns: int | None = None) -> None:
        """`blind_ns` is given for a poll: the time from the first stop to the last restart."""
        self.total.add(harvest)
        faults = harvest.failed_starts + harvest.gaps
        blind_ns = _NOT_A_POLL if blind_ns is None else blind_ns
        self._rows.extend((end_ns, harvest.bytes, harvest.largest, harvest.wraps, faults, blind_ns))

    def summary(self) -> dict[str, Any]:
        """`whole_share` is the part of the run that is known to be complete in the file, so a lower bound."""
        rows = np.array(self._rows, np.int64).view(_STRETCH)
        duration_ns = int(rows["end_ns"][-1])
        lengths, blind = np.diff(rows["end_ns"], prepend=0), rows["blind_ns"].clip(min=0)
        is_whole = (rows["wraps"] == 0) & (rows["faults"] == 0)
        polls = np.flatnonzero(rows["blind_ns"] != _NOT_A_POLL)
        # A poll answers for all that arrived since the one before.
        since, before_last = np.append(0, polls + 1)[:-1], rows[: polls[-1] + 1 if len(polls) else 0]
        per_poll = {
            "time_ns": rows["end_ns"][polls],
            "period_ns": np.diff(rows["end_ns"][polls], prepend=0),
            "bytes": np.add.reduceat(before_last["bytes"], since),
            "fill": (np.maximum.reduceat(before_last["largest"], since) / self.buffer_bytes).round(4),
            "wraps": np.add.reduceat(before_last["wraps"], since),
            "blind_ns": blind[polls],
        }
        total = self.total
        return {
            "duration_ns": duration_ns,
            "buffer_bytes": self.buffer_bytes,
            "bytes": total.bytes,
            "polls": len(polls),
            "wraps": total.wraps,
            "failed_starts": total.failed_starts,
            "gaps": total.gaps,
            "lost_records": total.lost_records,
            "blind_ns": int(blind.sum()),
            "whole_share": float((lengths - blind)[is_whole].sum() / max(duration_ns, 1)),
            "bytes_by_tenth": _bytes_by_tenth(rows["end_ns"], rows["bytes"], rows["wraps"] > 0),
            "per_poll": {name: column.tolist() for name, column in per_poll.items()},
        }


def _bytes_by_tenth(ends_ns: Ints, sizes: Ints, wrapped: np.typing.NDArray[np.bool_]) -> list[int]:
    """A whole stretch's bytes are spread over it. A wrapped one kept only the newest, so they lie at its end."""
    starts_ns = np.where(wrapped, ends_ns - 1, np.append(0, ends_ns[:-1]))
    totals = np.cumsum(sizes)
    times, so_far = (
        np.column_stack([starts_ns, ends_ns]).ravel(),
        np.column_stack([totals - sizes, totals]).ravel(),
    )
    edges = np.interp(np.linspace(0, ends_ns[-1], _TENTHS + 1), times, so_far).round().astype(np.int64)
    edges[0] = 0
    return list(np.diff(edges).tolist())
