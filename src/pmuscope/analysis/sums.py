"""Running sums of slices, from which totals can be worked out by any key."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.estimate import Estimated, EvenTurns, Fill, grown
from pmuscope.analysis.grouping import IGNORED, Grouping
from pmuscope.analysis.speedups import speedups
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Flag, Floats, Ints, run_starts

_PER_EVENT = ("count", "fill", "variance", "burst")
_PER_CHANNEL = (
    "slices",
    "enabled",
    "running",
    "offline",
    "suspect",
    "blind",
    "pairs",
    "paired",
    "unpaired",
    "stretch",
    "switching",
    "first",
    "last",
)
_FACTORS = ("speedup", "slowdown")


class Sums:
    """What the totals need to know of every slice so far, per set and channel."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._sets: dict[tuple[int, ...], dict[str, Floats]] = {}

    def add(self, estimated: Estimated) -> None:
        block = estimated.block
        sums = self._sums_of(estimated.events, int(block.channel[-1]) + 1)
        firsts = run_starts(block.channel)
        channels, lasts = block.channel[firsts], np.append(firsts[1:], len(block)) - 1
        sums["first"][channels] = np.where(
            sums["slices"][channels] > 0,
            sums["first"][channels],
            block.start_ns[firsts] - self.layout.start_ns,
        )
        sums["last"][channels] = block.end_ns[lasts] - self.layout.start_ns
        sums["slices"][channels] += lasts - firsts + 1
        columns = {"count": block.values, "enabled": block.enabled_ns, "running": block.running_ns}
        if block.flags.any():
            columns["offline"] = (block.enabled_ns - block.running_ns) * (
                block.flags & Flag.OFFLINE.value > 0
            )
            columns["suspect"] = block.flags & Flag.SUSPECT.value
        for name, column in columns.items():
            is_constant = column.strides == (0,)
            sums[name][..., channels] += (
                column[0] * (lasts - firsts + 1) if is_constant else np.add.reduceat(column, firsts, axis=-1)
            )
        if isinstance(estimated.estimates, EvenTurns):
            _add_even_turns(sums, estimated.estimates, channels)
        elif estimated.fill and len(estimated.fill.rows):
            _add_fill(sums, estimated.fill, block.channel[estimated.fill.rows])

    def _sums_of(self, events: tuple[int, ...], channels: int) -> dict[str, Floats]:
        if events not in self._sets:
            self._sets[events] = {name: np.zeros((len(events), 0)) for name in _PER_EVENT}
            self._sets[events] |= {name: np.zeros(0) for name in _PER_CHANNEL}
        sums = self._sets[events]
        if len(sums["slices"]) < channels:
            sums.update({name: grown(array, channels) for name, array in sums.items()})
        return sums

    def channels_by_group(self, grouping: Grouping) -> list[dict[int, set[int]]]:
        """For each group, the channels on which each event has slices. The events of a set share theirs."""
        groups = grouping.of_channels().tolist()
        found: list[dict[int, set[int]]] = [{} for _ in grouping.keys]
        for events, sums in self._sets.items():
            own: dict[int, set[int]] = defaultdict(set)
            for channel in np.flatnonzero(sums["slices"]).tolist():
                own[groups[channel]].add(channel)
            own.pop(IGNORED, None)
            for group, channels in own.items():
                known = found[group]
                known |= {event: known[event] | channels if event in known else channels for event in events}
        return found

    def parts(self, wanted: range, is_used: NDArray[np.bool_]) -> dict[str, Any]:
        """Flat columns with an entry for each wanted event, numbered from 0, on each of its used channels."""
        columns: dict[str, list[Any]] = defaultdict(list)
        factors = speedups(self.layout, self._sets)
        for events, sums in self._sets.items():
            rows = [row for row, event in enumerate(events) if event in wanted]
            if not rows:
                continue
            channels = np.flatnonzero(sums["slices"])
            channels = channels[is_used[channels]]
            columns["key"].append((np.take(events, np.c_[rows]) - wanted.start << 32 | channels).ravel())
            for name, array in (sums | dict(zip(_FACTORS, factors[events], strict=True))).items():
                own = array[np.c_[rows], channels] if name in _PER_EVENT else array[channels]
                columns[name].append(np.broadcast_to(own, (len(rows), len(channels))).ravel())
        keys, entry = np.unique(np.concatenate([np.zeros(0, np.int64), *columns["key"]]), return_inverse=True)
        parts: dict[str, Any] = {"event": keys >> 32, "channel": keys & 0xFFFF_FFFF}
        for name in (*_PER_EVENT, *_PER_CHANNEL, *_FACTORS):  # an event may have been in more than one set
            combine = (
                np.minimum
                if name == "first"
                else np.maximum
                if name in ("burst", "stretch", "last", *_FACTORS)
                else np.add
            )
            parts[name] = reduce_at(combine, entry, np.concatenate([np.zeros(0), *columns[name]]), len(keys))
        return parts


def _add_even_turns(sums: dict[str, Floats], turns: EvenTurns, channels: Ints) -> None:
    count = turns.pairs.shape[2]
    sums["fill"][:, channels] += np.einsum("ecs->ec", turns.pairs) * turns.per_pair
    squares = (turns.steps[..., None, :] @ turns.steps[..., None])[..., 0, 0]
    sums["variance"][:, channels] += squares * turns.variance_per_squared_step
    sums["burst"][:, channels] = np.maximum(
        sums["burst"][:, channels], turns.pairs.max(axis=2) * turns.per_pair
    )
    sums["pairs"][channels] += count
    sums["paired"][channels] += count * float(turns.gap_ns) ** 2
    sums["stretch"][channels] = np.maximum(sums["stretch"][channels], turns.gap_ns)


def _add_fill(sums: dict[str, Floats], fill: Fill, channel: Ints) -> None:
    firsts = run_starts(channel)
    channels, weight = channel[firsts], fill.unobserved_ns * fill.stretch_ns
    added = {"fill": fill.values, "variance": fill.variance, "blind": fill.unobserved_ns * fill.blind}
    added |= {"pairs": fill.paired * fill.unobserved_ns / fill.stretch_ns, "paired": weight * fill.paired}
    added["unpaired"] = weight * ~(fill.paired | fill.blind)
    added["switching"] = fill.switching_ns
    for name, column in added.items():
        sums[name][..., channels] += np.add.reduceat(column, firsts, axis=-1)
    for name, column in (("burst", fill.values), ("stretch", fill.stretch_ns)):
        sums[name][..., channels] = np.maximum(
            sums[name][..., channels], np.maximum.reduceat(column, firsts, axis=-1)
        )


def reduce_at(combine: np.ufunc, cells: Ints, values: Floats, size: int) -> Floats:
    """Combine the values that belong to each of `size` cells."""
    result = np.zeros(size)
    if combine is not np.add:
        result[cells] = values
    combine.at(result, cells, values)
    return result
