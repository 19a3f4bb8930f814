"""The samples of a perf.data file as a table."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmuscope.files import Path
from pmuscope.formats.perfdata.deltas import Deltas, counter_keys
from pmuscope.formats.perfdata.names import event_names
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.samples import SampleDecoder, Samples
from pmuscope.recording.arrays import number_array, text_array
from pmuscope.recording.slices import Ints

_SCHEMA = pa.schema(
    {
        "time_ns": pa.int64(),
        "cpu": pa.int32(),
        "pid": pa.int32(),
        "tid": pa.int32(),
        "ip": pa.uint64(),
        "period": pa.int64(),
        "name": pa.int64(),  # the event's index, until the rows are in order
        "callchain": pa.list_(pa.uint64()),
    }
)


def read_samples(path: Path) -> pa.Table:
    """Every sample of a perf.data file, in time order: time_ns, cpu, pid, tid, ip, period, name, callchain.

    A field that was not recorded is null. As in `perf script`, a sample that reads a group (`:S`) gives a row
    for each member that advanced, with the advance as its period. A file that is cut off or damaged gives
    what it holds, with a warning.
    """
    with PerfData(path) as file:
        decoder, deltas = SampleDecoder(file), Deltas()
        batches = []
        for records in file.batches():
            for samples in decoder.decode(records):
                batch = _batch(samples, decoder.periods(samples))
                if samples.reads:
                    keys = counter_keys(samples, file.header)
                    advances = deltas.of(samples.reads.members, keys, samples.reads.values)
                    batch = _row_per_member(batch, samples.reads.members, advances)
                batches.append(batch)
    if file.problems:
        warnings.warn(f"{file.path} is incomplete. {' '.join(file.problems)}", stacklevel=2)
    table = pa.Table.from_batches(batches, _SCHEMA)
    table = _in_time_order(table, np.concatenate([np.zeros(0, np.int64), *map(_times, batches)]))
    del batches
    names = text_array(event_names(file.header)).take(table["name"])
    return table.set_column(_SCHEMA.get_field_index("name"), "name", names)


def _batch(samples: Samples, periods: Ints) -> pa.RecordBatch:
    recorded = {name: samples.column(name) for name in ("time_ns", "cpu", "pid", "tid", "ip")}
    columns = {name: number_array(column) for name, column in recorded.items() if column is not None}
    columns |= {"period": number_array(periods, periods >= 0), "name": number_array(samples.event)}
    if chains := samples.callchains():
        bounds, addresses = number_array(chains[0].astype(np.int32)), number_array(chains[1])
        columns["callchain"] = pa.ListArray.from_arrays(bounds, addresses)
    filled = [
        columns[field.name] if field.name in columns else pa.nulls(len(samples), field.type)
        for field in _SCHEMA
    ]
    return pa.record_batch(filled, schema=_SCHEMA)


def _row_per_member(
    batch: pa.RecordBatch, members: tuple[int, ...], advances: NDArray[Any]
) -> pa.RecordBatch:
    sample, member = np.nonzero(advances.T)
    own = {"period": advances[member, sample], "name": np.array(members, np.int64)[member]}
    rows = number_array(sample)
    columns = [number_array(own[name]) if name in own else batch[name].take(rows) for name in _SCHEMA.names]
    return pa.record_batch(columns, schema=_SCHEMA)


def _times(batch: pa.RecordBatch) -> Ints:
    """Without `to_numpy`, which imports pandas. Samples with no time go last."""
    column = batch["time_ns"]
    if column.null_count:
        return np.full(len(column), np.iinfo(np.int64).max)
    return np.frombuffer(column.buffers()[1], np.int64, len(column))


def _in_time_order(table: pa.Table, times: Ints) -> pa.Table:
    """A file holds one CPU's samples after another's. NumPy's stable sort merges such runs in linear time."""
    if (times[1:] >= times[:-1]).all():
        return table
    order = number_array(np.argsort(times, kind="stable"))
    with ThreadPoolExecutor(2) as pool:  # the call chains, which come last, take as long as all the rest
        columns = list(pool.map(lambda column: column.take(order), table.columns[::-1]))
    return pa.Table.from_arrays(columns[::-1], schema=table.schema)
