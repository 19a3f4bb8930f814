"""Results as Parquet and CSV, written a stretch at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.csv as pa_csv
lazy import pyarrow.parquet as pq

from pmuscope.analysis.grouping import By
from pmuscope.analysis.tables import SliceTables, timeline_table
from pmuscope.run import Run

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r\n])"  # what makes a spreadsheet evaluate a cell
_FEWEST_ROWS_IN_GROUP = 1 << 17


def timeline_tables(run: Run, width_ns: int, by: By = None) -> Iterator[pa.Table]:
    """The columns of `Run.timeline` and `unit`. Rows that have a host also get `wall_time`."""
    for buckets in run.buckets(width_ns, by):
        table = timeline_table(buckets, dictionary=True)
        units, unit_of_row = np.unique(np.array(buckets.units, object), return_inverse=True)
        indexes = unit_of_row[[row for row, _ in buckets.series]].astype(np.int32)
        column = pa.DictionaryArray.from_arrays(
            np.tile(indexes, len(buckets.time_ns)), pa.array(units, pa.string())
        )
        table = table.append_column("unit", column)
        if "host" in buckets.key_names and run.layout.wall_start_ns is not None:
            wall_ns = (buckets.time_ns + run.layout.wall_start_ns).repeat(len(indexes))
            table = table.append_column("wall_time", pa.array(wall_ns, pa.timestamp("ns", "UTC")))
        yield table


def slice_schema(run: Run) -> pa.Schema:
    """The columns of `Run.slices`. All counts are real numbers if any is."""
    schema = SliceTables(run.layout).table(None).schema
    has_reals = any(block.values.dtype.kind == "f" for block in run.source.blocks())
    count = pa.field("count", pa.float64() if has_reals else pa.int64())
    return schema.set(schema.get_field_index("count"), count)


def slice_tables(run: Run, schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows of `Run.slices`. `schema` may be a whole fleet's, so keys that this run lacks are null."""
    for table in map(SliceTables(run.layout).table, chain([None], run.source.blocks())):
        own = set(table.column_names)
        columns = {name: table[name] if name in own else pa.nulls(len(table)) for name in schema.names}
        yield pa.table(columns).cast(schema, safe=False)


def describe(run: Run, width_ns: int | None) -> dict[str, Any]:
    """What a reader of the rows needs to know of the run."""
    about = {name: value for name, value in run.layout.about.items() if name != "plan"}
    return about | {
        "wall_start_ns": run.layout.wall_start_ns,
        "interval_ns": width_ns,
        "health": dict(run.health),
    }


def write_parquet(file: BinaryIO, tables: Iterable[pa.Table], description: dict[str, Any]) -> int:
    """Write at least one table, and return the number of rows."""
    groups = _joined(tables)
    first = next(groups)
    times = [name for name in first.column_names if name.endswith(("_ns", "_time"))]
    reals = [field.name for field in first.schema if pa.types.is_floating(field.type)]
    with pq.ParquetWriter(
        file,
        first.schema,
        compression="zstd",
        use_dictionary=[name for name in first.column_names if name not in times + reals],
        column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
        write_statistics=times,  # row groups follow one another in time, and differ in nothing else
        write_batch_size=1 << 14,
        store_schema=False,  # or names would come back as categories that differ from group to group
    ) as writer:
        writer.add_key_value_metadata({"pmuscope": json.dumps(description)})
        return _write_behind(writer.write_table, chain([first], groups))


def write_csv(file: BinaryIO, tables: Iterable[pa.Table]) -> int:
    """Write at least one table as RFC 4180 text in UTF-8, and return the number of rows."""
    safe = map(_for_spreadsheets, tables)
    first = next(safe)
    with pa_csv.CSVWriter(file, first.schema) as writer:
        return _write_behind(writer.write_table, chain([first], safe))


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """Text that would be taken for a formula gets an apostrophe. An open bound is empty: "-inf" is one too."""

    def as_text(texts: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(texts, _FORMULA_START, r"'\1")

    def cells(column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            return as_text(column.dictionary).take(column.indices)
        if pa.types.is_floating(column.type):
            return pc.if_else(pc.is_finite(column), column, None)
        return as_text(column) if pa.types.is_string(column.type) else column

    names = as_text(pa.array(table.column_names)).to_pylist()
    return pa.table([cells(column.combine_chunks()) for column in table.columns], names=names)


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = 0
    for table in tables:
        held.append(table)
        rows += len(table)
        if rows >= _FEWEST_ROWS_IN_GROUP:
            yield pa.concat_tables(held)
            held, rows = [], 0
    if held:
        yield pa.concat_tables(held)


def _write_behind(write: Callable[[pa.Table], None], tables: Iterable[pa.Table]) -> int:
    """Arrow encodes without the GIL, so each table is written while the next is worked out."""
    rows = 0
    pending: Future[None] | None = None
    with ThreadPoolExecutor(1) as pool:
        for table in tables:
            if pending:
                pending.result()
            pending = pool.submit(write, table)
            rows += len(table)
    if pending:
        pending.result()
    return rows
