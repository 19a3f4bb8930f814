"""Results as Arrow tables."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pmuscope.analysis.timeline import Buckets
from pmuscope.analysis.totals import Totals
from pmuscope.recording.arrays import number_array, text_array
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Slices

_NUMERIC_KEYS = ("cpu", "socket", "node", "thread", "pid")


def _key_array(name: str, values: Sequence[Any], repeats: int = 1) -> pa.Array:
    present = [value for value in values if value is not None]
    if all(isinstance(value, int) for value in present) and (present or name in _NUMERIC_KEYS):
        numbers = np.array([value or 0 for value in values], np.int64)
        return number_array(np.tile(numbers, repeats), np.tile([one is not None for one in values], repeats))
    return text_array([None if value is None else str(value) for value in values], repeats)


# A timeline's stretches are equally long, so they can share the columns that only repeat.
_repeated_keys = functools.lru_cache(maxsize=4)(_key_array)


@functools.lru_cache(maxsize=1)
def _constant(value: float, length: int) -> pa.Array:
    return number_array(np.full(length, value))


def _table(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def totals_table(totals: Totals) -> pa.Table:
    def texts(*names: str) -> dict[str, pa.Array]:
        return {name: text_array([row[name] for row in totals.rows]) for name in names}

    def numbers(dtype: type, *names: str) -> dict[str, pa.Array]:
        return {name: number_array(np.array([row[name] for row in totals.rows], dtype)) for name in names}

    columns = texts("name") | numbers(float, "value", "low", "high", "coverage") | texts("unit")
    columns |= {name: _key_array(name, [row[name] for row in totals.rows]) for name in totals.keys}
    return _table(columns | texts("quality") | numbers(np.int64, "parts", "skew_ns") | texts("note"))


def timeline_table(buckets: Buckets, *, dictionary: bool = False) -> pa.Table:
    """A row per bucket and series, in time order. With `dictionary`, text columns are dictionary-encoded."""
    rows, groups = np.array(buckets.series, np.int64).reshape(-1, 2).T
    count = len(buckets.time_ns)

    def numbers(values: Any) -> pa.Array:
        if values.size and not any(values.strides):
            return _constant(values.flat[0], count * len(rows))
        return number_array(values[rows, groups].T.ravel())

    def labels(name: str, choices: Sequence[Any], indexes: Any) -> pa.Array:
        if dictionary and (every := _key_array(name, choices)).type == pa.string():
            encoded = every.dictionary_encode()
            repeated = number_array(np.tile(indexes.astype(np.int32), count))
            return pa.DictionaryArray.from_arrays(encoded.indices.take(repeated), encoded.dictionary)
        return _repeated_keys(name, tuple(choices[index] for index in indexes.tolist()), count)

    values = buckets.values
    value = numbers(values.value)
    columns = {"time_ns": number_array(buckets.time_ns.repeat(len(rows)))}
    columns |= {
        "name": labels("name", buckets.names, rows),
        "value": value,
        "coverage": numbers(values.coverage),
    }
    for position, name in enumerate(buckets.key_names):
        columns[name] = labels(name, [key[position] for key in buckets.keys], groups)
    for name, bound in (("low", values.low), ("high", values.high)):
        columns[name] = value if bound is values.value else numbers(bound)
    return _table(columns)


class SliceTables:
    """Makes tables of raw slices, a row per event. The layout must be complete."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._names = pa.array([event.name for event in layout.events], pa.string())
        self._restates = np.array(["restates" in keys for keys in layout.channels], bool)
        shown = (keys for keys in layout.channels if "restates" not in keys)
        names = dict.fromkeys(["pmu", "cpu", *(name for keys in shown for name in keys)])
        self._keys = {
            name: _key_array(name, [keys.get(name) for keys in layout.channels])
            for name in names
            if name != "spans"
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
