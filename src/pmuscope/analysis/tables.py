"""Results as Arrow tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pmuscope.analysis.timeline import Buckets
from pmuscope.analysis.totals import Totals
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Slices

_NUMERIC_KEYS = ("cpu", "socket", "node", "thread", "pid")
_HIDDEN_KEYS = ("spans", "restates")


def key_array(name: str, values: Sequence[Any]) -> pa.Array:
    present = [value for value in values if value is not None]
    if all(isinstance(value, int) for value in present) and (present or name in _NUMERIC_KEYS):
        return pa.array(values, pa.int64())
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def totals_table(totals: Totals) -> pa.Table:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        return pa.array([row[name] for row in totals.rows], kind)

    columns = {"name": column("name", pa.string())}
    columns |= {name: column(name, pa.float64()) for name in ("value", "low", "high", "coverage")}
    columns["unit"] = column("unit", pa.string())
    columns |= {name: key_array(name, [row[name] for row in totals.rows]) for name in totals.keys}
    columns["quality"] = column("quality", pa.string())
    columns |= {name: column(name, pa.int64()) for name in ("parts", "skew_ns")}
    return pa.table(columns | {"note": column("note", pa.string())})


def timeline_table(buckets: Buckets, *, dictionary: bool = False) -> pa.Table:
    """A row per bucket and series, in time order. With `dictionary`, text columns are dictionary-encoded."""
    rows, groups = np.array(buckets.series, np.int64).reshape(-1, 2).T

    def numbers(values: Any) -> pa.Array:
        return pa.array(values[rows, groups].T.ravel(), pa.float64(), from_pandas=True)

    def labels(choices: pa.Array, indexes: Any) -> pa.Array:
        repeated = np.tile(indexes.astype(np.int32), len(buckets.time_ns))
        if dictionary and choices.type == pa.string():
            encoded = choices.dictionary_encode()
            return pa.DictionaryArray.from_arrays(encoded.indices.take(repeated), encoded.dictionary)
        return choices.take(repeated)

    values = buckets.values
    value = numbers(values.value)
    columns = {"time_ns": pa.array(buckets.time_ns.repeat(len(rows)), pa.int64())}
    columns |= {"name": labels(pa.array(buckets.names, pa.string()), rows), "value": value}
    columns["coverage"] = numbers(values.coverage)
    for position, name in enumerate(buckets.key_names):
        columns[name] = labels(key_array(name, [key[position] for key in buckets.keys]), groups)
    for name, bound in (("low", values.low), ("high", values.high)):
        columns[name] = value if bound is values.value else numbers(bound)
    return pa.table(columns)


class SliceTables:
    """Makes tables of raw slices, a row per event. The layout must be complete."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._names = pa.array([event.name for event in layout.events], pa.string())
        self._restates = np.array(["restates" in keys for keys in layout.channels], bool)
        names = dict.fromkeys(["pmu", "cpu", *(name for keys in layout.channels for name in keys)])
        self._keys = {
            name: key_array(name, [keys.get(name) for keys in layout.channels])
            for name in names
            if name not in _HIDDEN_KEYS
        }

    def table(self, block: Slices | None) -> pa.Table:
        """With no block, an empty table of the same columns."""
        events = self._layout.sets[block.set_id] if block else ()
        block = (
            block.take(~self._restates[block.channel])
            if block
            else Slices.build(0, 0, 0, 0, np.zeros((0, 0), np.int64))
        )

        def repeated(column: Any) -> Any:
            return np.tile(column, len(events))

        channels = repeated(block.channel)
        keys = {name: choices.take(channels) for name, choices in self._keys.items()}
        origin = self._layout.start_ns
        return pa.table(
            {
                "start_ns": repeated(block.start_ns - origin),
                "end_ns": repeated(block.end_ns - origin),
                "running_ns": repeated(block.running_ns),
                "pmu": keys.pop("pmu"),
                "cpu": keys.pop("cpu"),
                "name": self._names.take(np.array(events, np.int64).repeat(len(block))),
                "count": pa.array(block.values.ravel(), from_pandas=True),
                **{
                    name: repeated(getattr(block, name))
                    for name in ("enabled_ns", "gap_at_ns", "gap_ns", "flags")
                },
                **keys,
            }
        )
