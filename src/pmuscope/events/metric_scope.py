"""The parts of a recorded formula that depend on which row of the results it is for.

Vendors write "per socket" as `x / #num_packages`. With the machine's 2 in its place, each socket's row
would be half the truth, so such counts stay in the formula and are taken from the row itself.
"""

from collections.abc import Collection, Mapping

from pmuscope.events.formula import Formula
from pmuscope.recording.layout import Layout

# Each literal counts the distinct values of one key.
SCOPE_LITERALS = {
    "#num_packages": "socket",
    "#num_dies": "die",
    "#num_cores": "core",
    "#num_cpus": "cpu",
    "#num_cpus_online": "cpu",
}


def scope_values(formula: Formula, layout: Layout, channels: Mapping[str, Collection[int]]) -> dict[str, int]:
    """The values that `formula.evaluate` needs for one row, besides its events and `duration_time`.

    `channels` has, for each event's name, the channels whose counts were added up for that row.
    """
    values = {}
    for leaf in formula.leaves:
        if leaf.kind == "source_count":
            found = _distinct(layout, "pmu", channels.get(leaf.name, ()))
        elif leaf.kind == "literal" and leaf.name in SCOPE_LITERALS:
            key = SCOPE_LITERALS[leaf.name]
            found = _distinct(layout, key, [one for name in formula.names for one in channels.get(name, ())])
            # A task has no place of its own: it may run anywhere.
            found = found or {keys.get(key, cpu) for cpu, keys in layout.topology.items()}
        else:
            continue
        if found:
            values[leaf.key] = len(found)
    return values


def _distinct(layout: Layout, key: str, channels: Collection[int]) -> set[object]:
    """Each host has its own socket 0."""
    pairs = {(layout.key_of(channel, "host"), layout.key_of(channel, key)) for channel in channels}
    return {pair for pair in pairs if pair[1] is not None or key == "pmu"}
