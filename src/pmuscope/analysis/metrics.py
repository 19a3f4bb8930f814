"""Metrics from events' values, with intervals that follow from theirs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pmuscope.recording.layout import Layout, MetricInfo
from pmuscope.recording.slices import Floats
lazy from pmuscope.events.formula import Formula
lazy from pmuscope.events.metric_scope import scope_values


class Values(NamedTuple):
    """Arrays of one shape: [row, group] for totals, and [row, group, bucket] for a timeline.

    To save work, exact values are their own `low` and `high`, and whole coverage may be a broadcast 1.
    """

    value: Floats
    low: Floats
    high: Floats
    coverage: Floats


class Metric:
    def __init__(self, info: MetricInfo, layout: Layout) -> None:
        self.info, self._layout = info, layout
        self._formula: Formula = Formula(info.formula)
        index_of = {event.name: index for index, event in reversed(list(enumerate(layout.events)))}
        self.inputs = {name: index_of[name] for name in self._formula.names if name in index_of}

    def evaluate(
        self, events: Values, seconds: Floats | float, channels: Sequence[Mapping[int, set[int]]]
    ) -> Values:
        """`channels` has, for each group, the channels that were added up for each event."""
        shape, rows = events.value.shape[1:], list(self.inputs.values())
        known: dict[str, Floats | float] = {"duration_time": seconds, **self._scope(channels, len(shape))}
        known |= {name: events.value[event] for name, event in self.inputs.items()}
        value = np.broadcast_to(self._formula.evaluate(known) * self.info.scale, shape)
        is_whole = _is_whole(events.coverage)
        coverage = np.broadcast_to(1.0, shape) if is_whole else events.coverage[rows].min(axis=0, initial=1)
        if events.low is events.high:
            return Values(value, value, value, coverage)
        below, above = np.zeros(shape), np.zeros(shape)
        # Move one event at a time to each of its bounds, and add the effects as independent errors.
        for name, event in self.inputs.items():
            if (events.coverage[event] < 1).any():
                bounds = np.stack([events.low[event], np.minimum(events.high[event], 1e60)])
                shifts = self._formula.evaluate(known | {name: bounds}) * self.info.scale - value
                shifts = np.nan_to_num(shifts, nan=1e60)
                below += np.minimum(shifts.min(axis=0), 0) ** 2
                above += np.maximum(shifts.max(axis=0), 0) ** 2
        below, above = (np.where(spread > 1e60, np.inf, np.sqrt(spread)) for spread in (below, above))
        return Values(value, value - below, value + above, coverage)

    def _scope(self, channels: Sequence[Mapping[int, set[int]]], dimensions: int) -> dict[str, Floats]:
        if len(self._formula.leaves) == len(self._formula.names):
            return {}
        scopes = [
            scope_values(
                self._formula,
                self._layout,
                {name: group.get(event, ()) for name, event in self.inputs.items()},
            )
            for group in channels
        ]
        shape = (-1,) + (1,) * (dimensions - 1)
        names = {name for scope in scopes for name in scope}
        return {name: np.reshape([scope.get(name, np.nan) for scope in scopes], shape) for name in names}


def with_metrics(
    events: Values,
    metrics: Sequence[Metric],
    seconds: Floats | float,
    channels: Sequence[Mapping[int, set[int]]],
) -> Values:
    """The events' rows, followed by a row for each metric."""
    if not metrics:
        return events
    rows = [metric.evaluate(events, seconds, channels) for metric in metrics]

    def joined(field: str) -> Floats:
        return np.concatenate([getattr(events, field), *(getattr(row, field)[None] for row in rows)])

    value = joined("value")
    low, high = (value, value) if events.low is events.high else (joined("low"), joined("high"))
    is_whole = _is_whole(events.coverage)
    return Values(value, low, high, np.broadcast_to(1.0, value.shape) if is_whole else joined("coverage"))


def _is_whole(coverage: Floats) -> bool:
    return not any(coverage.strides) and bool((coverage.flat[:1] == 1).all())
