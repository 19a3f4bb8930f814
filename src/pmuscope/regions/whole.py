"""pmuscope.measure"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
lazy import pyarrow as pa

from pmuscope.recording.layout import HeldSource
from pmuscope.recording.slices import Slices
from pmuscope.regions.counters import Counters, Names
from pmuscope.regions.region import refuse_suspending
from pmuscope.run import Run

_MOST_ROUNDS = 3  # one is enough, unless someone else takes the counters


def measure(
    function: Callable[[], object], events: Names = (), *, metrics: Names = (), counters: int | None = None
) -> pa.Table:
    """Call `function` until each event has been counted for one whole call, and return those counts.

    The table is that of `Counters.totals`, and nothing in it is scaled. An event that was on during several
    calls has the count of the last.
    """
    refuse_suspending(function)
    latest: dict[tuple[int, int], Slices] = {}  # by set and channel

    def keep_latest(blocks: list[Slices]) -> None:
        for block in blocks:
            key, last = (block.set_id, int(block.channel[-1])), block.take(slice(-1, None))
            if last.running_ns[0] or key not in latest:
                start_ns = last.start_ns + last.gap_ns * last.running_ns
                one = np.ones(1, np.int64)
                latest[key] = replace(last, start_ns=start_ns, enabled_ns=one, gap_ns=0 * one)

    with Counters(events, metrics=metrics, counters=counters) as counting:
        ledger, region = counting._ledger, counting.region("measure")
        ledger.listeners.append(keep_latest)
        for _ in range(_MOST_ROUNDS):
            for _ in range(counting.turns):
                with region:
                    function()
            if ledger.has_seen_every_set():
                break
    return Run(HeldSource(ledger.layout, ledger.health, list(latest.values()))).totals()
