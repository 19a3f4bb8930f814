"""What each thread was called at each moment."""

import numpy as np

from pmuscope.formats.perfdata.records import Records
from pmuscope.linux import abi
from pmuscope.recording.slices import Ints

_COMM_BYTES = 16
_COMM_NAME_AT, _FORK_BYTES = 16, 24


class TaskNames:
    """Pass each batch to `add`, then call `finish`. `at` then gives indexes into `names`, whose first is None."""

    def __init__(self) -> None:
        # A time, a thread, and its new name or its parent. No record names the idle task.
        self._changes: list[tuple[int, int, str | int]] = [(-1, 0, "swapper")]

    def add(self, records: Records, times_ns: Ints) -> None:
        is_comm = (records.types == abi.RECORD_COMM) & (records.sizes > _COMM_NAME_AT)
        rows = is_comm | (records.types == abi.RECORD_FORK) & (records.sizes >= _FORK_BYTES)
        for time_ns, (kind, _, body) in zip(
            times_ns[rows].tolist(), records.take(rows).bodies(), strict=True
        ):
            if kind == abi.RECORD_COMM:
                (tid,) = body.unpack("4xi")
                self._changes.append((time_ns, tid, body.text(min(body.left, _COMM_BYTES))))
            else:
                self._changes.append((time_ns, *body.unpack("8xii")))

    def finish(self) -> None:
        self._changes.sort(key=lambda change: change[0])  # a file holds one CPU's records after another's
        numbers: dict[str | None, int] = {None: 0}
        latest: dict[int, int] = {}
        rows = [(-1 << 63, -1 << 31, 0)]
        for time_ns, tid, name_or_parent in self._changes:
            if isinstance(name_or_parent, str):
                latest[tid] = numbers.setdefault(name_or_parent, len(numbers))
            elif time_ns > 0 or tid not in latest:  # perf makes up the births of tasks that it found running
                latest[tid] = latest.get(name_or_parent, 0)
            rows.append((time_ns, tid, latest[tid]))
        self._changes.clear()
        self.names = list(numbers)
        self._times_ns, tids, name_numbers = np.array(rows, np.int64).T.copy()
        keys = tids << 32 | np.arange(len(rows))
        order = np.argsort(keys)
        self._keys, self._numbers = keys[order], name_numbers[order]

    def at(self, tids: Ints, times_ns: Ints) -> Ints:
        wanted = tids << 32 | self._times_ns.searchsorted(times_ns, "right") - 1
        latest = self._keys.searchsorted(wanted, "right") - 1
        return np.where(self._keys[latest] >> 32 == tids, self._numbers[latest], 0)
