"""The .pmu file: an Arrow IPC stream with a row per block of slices. docs/format.md describes it."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pmuscope.durations import SECOND
from pmuscope.errors import FormatError
from pmuscope.files import Path
from pmuscope.recording.arrays import list_array, number_array
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.metadata import LayoutJournal, apply_update, parse_update
from pmuscope.recording.slices import Slices

FORMAT_VERSION = 1
_KEY = b"pmuscope"
_LARGEST_REAL = 1e100
_FURTHEST_OUTSIDE_NS = 600 * SECOND  # of the run; a device's clock may be a little off
_MOST_VALUES = 1 << 28  # in a block with silent events, whose size the file's own does not bound
# Times are stored as differences, most of which are 0 or nearly constant and so compress to almost nothing.
_TIMES = ("channel", "lead_ns", "span_ns", "idle_ns", "unobserved_ns", "gap_at_ns", "gap_ns", "flags")
_SCHEMA = pa.schema(
    [
        ("set", pa.int64()),
        *((name, pa.list_(pa.int64())) for name in (*_TIMES, "silent", "counts")),
        ("reals", pa.list_(pa.float64())),
    ]
)


class RecordingWriter:
    """Appends batches. Each is on its way to the disk when `write` returns, and is readable without the rest."""

    def __init__(self, file: BinaryIO, layout: Layout, health: Health) -> None:
        self._file = io.BufferedWriter(file, 1 << 20)
        self._journal, self._health = LayoutJournal(layout), health
        header = json.dumps({"version": FORMAT_VERSION, **self._journal.update()})
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._file)
            self._stream = pa.ipc.new_stream(
                self._file, _SCHEMA.with_metadata({_KEY: header}), options=options
            )
            self.write([])
            undo.pop_all()

    def write(self, blocks: Sequence[Slices]) -> None:
        sets = number_array(np.array([block.set_id for block in blocks], np.int64))
        encoded = [_encode(block) for block in blocks]
        lists = [
            list_array([parts[column] for parts in encoded], np.float64 if name == "reals" else np.int64)
            for column, name in enumerate(_SCHEMA.names[1:])
        ]
        update = json.dumps({"health": dataclasses.asdict(self._health), **self._journal.update()})
        batch = pa.RecordBatch.from_arrays([sets, *lists], schema=_SCHEMA)
        self._stream.write_batch(batch, custom_metadata={_KEY: update})
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self._stream.close()


def _encode(block: Slices) -> list[NDArray[Any]]:
    lead = block.start_ns.copy()
    lead[1:] -= block.end_ns[:-1]
    span = block.end_ns - block.start_ns
    is_real, nothing = block.values.dtype.kind == "f", lead[:0]
    fired = block.values.any(axis=1) | is_real  # of hundreds of tracepoints, most are silent
    values = (block.values if fired.all() else block.values[fired]).ravel()
    return [
        *(block.channel, lead, span, span - block.enabled_ns, block.enabled_ns - block.running_ns),
        *(block.gap_at_ns, block.gap_ns, block.flags, np.flatnonzero(~fired)),
        *((nothing, values) if is_real else (values, nothing)),
    ]


class Recording:
    """A .pmu file as a source. One that was cut off gives every whole batch, and is not `health.complete`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.layout, self.health = Layout(), Health()
        self._batches_applied = 0
        with pa.OSFile(str(path)) as file:
            try:
                schema = pa.ipc.open_stream(file).schema
                header = parse_update((schema.metadata or {})[_KEY])
                version = header["version"]
            except pa.ArrowException, OSError, ValueError, KeyError, TypeError, RecursionError:
                raise FormatError(f"{path} is not a pmuscope recording, or ends inside its header.") from None
        if version != FORMAT_VERSION:
            raise FormatError(f"{path} has format version {version}. Upgrade pmuscope to read it.")
        if not schema.equals(_SCHEMA):
            raise FormatError(f"{path} is damaged: its columns are not those of a recording.")
        try:
            apply_update(header, self.layout, self.health)
        except ValueError as error:
            raise FormatError(f"{path} is damaged: {error}.") from None

    def blocks(self) -> Iterator[Slices]:
        with pa.OSFile(str(self._path)) as file:
            stream = pa.ipc.open_stream(file)
            for number in range(1 << 62):
                try:
                    batch, metadata = stream.read_next_batch_with_custom_metadata()
                    batch.validate(full=True)
                    if number == self._batches_applied:
                        apply_update(parse_update(metadata[_KEY]), self.layout, self.health)
                        self._batches_applied += 1
                    blocks = self._decode(batch)
                except StopIteration:
                    break
                except pa.ArrowException, OSError, ValueError, KeyError, TypeError, RecursionError:
                    self.health.complete = False
                    self.health.note(f"The file is cut off or damaged after {number} batches.")
                    break
                yield from blocks

    def _decode(self, batch: pa.RecordBatch) -> list[Slices]:
        columns = [
            (_numbers(column.offsets).tolist(), _numbers(column.values)) for column in batch.columns[1:]
        ]
        blocks = []
        for row, set_id in enumerate(_numbers(batch.column(0)).tolist()):
            *times, silent, counts, reals = (
                values[offsets[row] : offsets[row + 1]] for offsets, values in columns
            )
            channel, lead, span, idle, unobserved, gap_at, gap, flags = times
            if not 0 <= set_id < len(self.layout.sets) or len(set(map(len, times))) > 1:
                raise ValueError("a block does not match the layout")
            if not len(channel):
                continue
            end, enabled = np.cumsum(lead + span), span - idle
            running = enabled - unobserved
            if channel.min() < 0 or channel.max() >= len(self.layout.channels):
                raise ValueError("a slice has no channel")
            self._refuse_absurd(end - span, end)
            if len(reals) and (abs(reals[np.isfinite(reals)]) > _LARGEST_REAL).any():
                raise ValueError("a value is too large to have been measured")
            # The kernel's times can step back. Counts are cumulative, so such a slice is kept, with no duration.
            if min(column.min() for column in (span, running, unobserved, gap_at, gap)) < 0:
                span, running, gap_at, gap = (np.maximum(one, 0) for one in (span, running, gap_at, gap))
                enabled = running + np.maximum(unobserved, 0)
            values = _with_zeros(
                reals if len(reals) else counts, silent, len(self.layout.sets[set_id]), len(channel)
            )
            blocks.append(
                Slices(
                    set_id, channel, end - span, end, enabled, running, gap_at, gap, flags, values
                ).by_channel()
            )
        return blocks

    def _refuse_absurd(self, *times: NDArray[np.int64]) -> None:
        """One damaged time would stretch a timeline without end."""
        first_ns = self.layout.start_ns - _FURTHEST_OUTSIDE_NS
        last_ns = self.layout.start_ns + self.health.duration_ns + _FURTHEST_OUTSIDE_NS
        if any(int(column.min()) < first_ns or int(column.max()) > last_ns for column in times):
            raise ValueError("a slice lies outside the run")


def _with_zeros(stored: NDArray[Any], silent: NDArray[np.int64], events: int, slices: int) -> NDArray[Any]:
    """[event, slice], from the values of the events that are not `silent`."""
    stored = stored.reshape(events - len(silent), slices)
    if not len(silent):
        return stored
    if events * slices > _MOST_VALUES or silent.min() < 0 or silent.max() >= events:
        raise ValueError("a block's silent events are impossible")
    values, fired = np.zeros((events, slices), stored.dtype), np.ones(events, bool)
    fired[silent] = False
    values[fired] = stored
    return values


def _numbers(array: pa.Array) -> NDArray[Any]:
    dtype = np.dtype({"int32": "i4", "int64": "i8", "double": "f8"}[str(array.type)])
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
