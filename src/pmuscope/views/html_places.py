"""The report's breakdowns: totals for each host, CPU, unit, thread, cgroup and region."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pmuscope.analysis.metrics import Metric, Values
from pmuscope.analysis.timeline import Timeline
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats
from pmuscope.run import Run
from pmuscope.views.html_columns import Cell, Columns, Packer, as_rates, cells_of
from pmuscope.views.region_spans import region_spans

_MOST_TOTALS = 70_000  # in one panel; past this its innermost level is left out
_MOST_SHAPES = 8_000
_MOST_LANES = 24
_NESTING = ("socket", "node", "die", "cluster", "core", "cpu")
_NAMED_ANYWAY = ("host", "socket", "device", "comm")  # even around a single tile


class _Panel(NamedTuple):
    title: str
    levels: tuple[str, ...]  # outermost first; the last names a tile
    channels: set[int]


def start_shapes(run: Run) -> Timeline | None:
    """Each host's or CPU's shape over time. Asked for first, it costs no pass of its own."""
    layout = run.source.layout
    hosts = layout.about.get("hosts")
    by, places = (
        ("host", len(hosts)) if isinstance(hosts, list) and len(hosts) > 1 else ("cpu", len(layout.topology))
    )
    return run.outline(by) if 0 < places * len(layout.events) <= _MOST_SHAPES else None


def describe_places(
    run: Run, columns: Columns, outline: Timeline | None, packer: Packer
) -> list[dict[str, Any]]:
    layout = run.layout
    inputs = [[event] for event in range(len(layout.events))]
    inputs += [list(Metric(info, layout).inputs.values()) for info in layout.metrics]
    shape_key, shapes = _shapes(outline, layout)
    described = []
    for panel in _panels(layout):
        levels = panel.levels
        while levels and len(_keys(layout, panel.channels, levels)) * len(inputs) > _MOST_TOTALS:
            levels = levels[:-1]
        wanted = _keys(layout, panel.channels, levels)
        if not levels or (len(wanted) < 2 and panel.title not in ("Units", "Regions")):
            continue
        counted = {event for event, channels in columns.channels_of.items() if channels & panel.channels}
        totals = run.total_rows(levels)
        found: dict[int, dict[tuple[Any, ...], dict[str, Any]]] = {}
        for total, (row, key) in zip(totals.rows, totals.cells, strict=True):
            if key in wanted and counted.issuperset(inputs[row]):
                found.setdefault(row, {})[key] = total
        keys = list(dict.fromkeys(key for _, key in totals.cells if key in wanted))
        rows = {}
        for row, of_key in found.items():
            numbers = np.array(
                [[of_key.get(key, {}).get(name) for key in keys] for name in Values._fields], float
            )
            rows[row] = packer.add_planes(dict(zip(Values._fields, numbers, strict=True)))
            if levels[-1] == shape_key and all((row, key[-1:]) in shapes for key in keys):
                rows[row]["shapes"] = packer.add(np.concatenate([shapes[row, key[-1:]] for key in keys]))
        if rows:
            described.append({"title": panel.title, "levels": levels, "keys": keys, "rows": rows})
    return described


def _panels(layout: Layout) -> Iterator[_Panel]:
    def having(*names: str) -> set[int]:
        channels = range(len(layout.channels))
        return {one for one in channels if any(layout.key_of(one, name) is not None for name in names)}

    units = having("spans", "device")
    for title, names, channels in (
        ("Hosts", ("host",), having("host")),
        ("CPUs", ("host", *_NESTING), having(*_NESTING) - units),
        ("Units", ("host", "socket", "die", "cluster", "device", "pmu"), units),
        ("Cgroups", ("cgroup",), having("cgroup")),
        ("GPU contexts", ("context",), having("context")),
        ("Threads", ("host", "comm", "pid", "thread"), having("thread", "pid")),
        ("Regions", ("region",), having("region")),
    ):
        if channels:
            yield _Panel(title, _telling_levels(layout, channels, names), channels)
    if len(_keys(layout, having("file"), ("file",))) > len(_keys(layout, having("file"), ("host",))):
        yield _Panel("Recordings", ("host", "file"), having("file"))


def _telling_levels(layout: Layout, channels: set[int], names: tuple[str, ...]) -> tuple[str, ...]:
    """The innermost key that the channels have, inside those that divide them in a way of their own."""
    present = tuple(name for name in names if _keys(layout, channels, (name,)) != {(None,)})
    places = _keys(layout, channels, present)
    counts = [len({key[:depth] for key in places}) for depth in range(len(present))]
    outer = [
        name
        for name, before, after in zip(present, counts, counts[1:], strict=False)
        if before < after < len(places) or (before < after and name in _NAMED_ANYWAY)
    ]
    return (*outer, *present[-1:])


def _keys(layout: Layout, channels: set[int], levels: tuple[str, ...]) -> set[tuple[Any, ...]]:
    return {tuple(layout.key_of(channel, name) for name in levels) for channel in channels}


def _shapes(outline: Timeline | None, layout: Layout) -> tuple[str | None, dict[Cell, Floats]]:
    if outline is None or outline.pending() < 4:
        return None, {}
    buckets = outline.take(outline.pending() - 1)  # the last is partly beyond the end
    rates = as_rates(buckets.evaluator.value_alone(buckets.tally), buckets.tally.seconds, layout)
    return buckets.key_names[0], {
        cell: rates[at] for cell, at in zip(cells_of(buckets), buckets.series, strict=True)
    }


def describe_regions(run: Run, columns: Columns, packer: Packer) -> list[dict[str, Any]]:
    """Each region's time, longest first. The longest have a lane: the share of each column that they took."""
    layout, width_ns, size = run.layout, columns.width_ns, columns.size
    names = [keys.get("region") for keys in layout.channels]
    regions = list(dict.fromkeys(name for name in names if name is not None))
    number_of = {name: number for number, name in enumerate(regions)}
    region_of = np.array([number_of.get(name, 0) for name in names], np.int64)  # type: ignore[arg-type]
    time_ns = np.zeros(len(regions))
    for channels, start_ns, end_ns in region_spans(run):
        time_ns += np.bincount(region_of[channels], end_ns - start_ns, len(regions))
    order = np.argsort(-time_ns, kind="stable")
    lane_of = np.minimum(np.argsort(order), _MOST_LANES)
    # A span adds 1 to the slope of "time so far" at its start, and takes it away at its end.
    slopes = np.zeros((_MOST_LANES + 1, size + 2))
    for channels, *edges in region_spans(run):
        for sign, edge_ns in zip((1, -1), edges, strict=True):
            part, column = np.modf(np.minimum(edge_ns / width_ns, size))
            at = lane_of[region_of[channels]], column.astype(np.int64)
            np.add.at(slopes, at, sign * (1 - part))
            np.add.at(slopes, (at[0], at[1] + 1), sign * part)
    shares = np.cumsum(slopes, axis=1)[:, :size].round(6)
    return [
        {"name": regions[region], "time_ns": time_ns[region]}
        | ({"lane": packer.add(shares[lane])} if lane < _MOST_LANES else {})
        for lane, region in enumerate(order.tolist())
    ]
