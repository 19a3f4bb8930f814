"""Results as JSON. Missing values and open bounds are null, and whole counts are integers."""

import json
import math
from collections.abc import Iterator
from typing import Any

from pmuscope.analysis.timeline import Buckets
from pmuscope.analysis.totals import Totals
from pmuscope.recording.layout import Health


def plain(value: Any) -> Any:
    if isinstance(value, float):
        return (
            None
            if not math.isfinite(value)
            else int(value)
            if value.is_integer() and abs(value) < 1e18
            else value
        )
    return value


class JsonReport:
    """Writes {"timeline": […], "totals": […], "health": {…}} piece by piece, so that a timeline can stream."""

    def __init__(self) -> None:
        self._separator = ""
        self._has_timeline = False

    def timeline(self, buckets: Buckets) -> str:
        pieces = [] if self._has_timeline else ['{"timeline": [']
        self._has_timeline = True
        for row in _timeline_rows(buckets):
            pieces += (self._separator, "\n", json.dumps(row))
            self._separator = ","
        return "".join(pieces)

    def end(self, totals: Totals, health: Health, **more: Any) -> str:
        rows = [{name: plain(value) for name, value in row.items()} for row in totals.rows]
        text = json.dumps({"totals": rows, "health": dict(health), **more})
        return f"],\n{text[1:]}\n" if self._has_timeline else f"{text}\n"


def _timeline_rows(buckets: Buckets) -> Iterator[dict[str, Any]]:
    series = [
        (
            buckets.names[row],
            dict(zip(buckets.key_names, buckets.keys[group], strict=True)),
            [list(map(plain, array[row, group].tolist())) for array in buckets.values],
        )
        for row, group in buckets.series
    ]
    for at, time_ns in enumerate(buckets.time_ns.tolist()):
        for name, keys, (value, low, high, coverage) in series:
            yield {
                "time_ns": time_ns,
                "name": name,
                "value": value[at],
                "coverage": coverage[at],
                **keys,
                "low": low[at],
                "high": high[at],
            }


def health_json(health: Health, **more: Any) -> str:
    return json.dumps({**more, "health": dict(health)})
