"""A PMCU stream word by word, as the patch series' `perf report -D` prints it."""

from collections.abc import Iterator

import numpy as np

from pmuscope.capture.pmcu.stream import StreamHeader
from pmuscope.formats.pmcu import Stream


def dump_stream(stream: Stream) -> Iterator[str]:
    """The text, in pieces that each end a line."""
    header = stream.header()
    yield f". ... HISI PMCU data: size {stream.size:#x} bytes\n"
    yield from (f"{line}\n" for line in _header_lines(header, stream.start()[: header.size]))
    yield f". ... Data: size {max(stream.size - header.size, 0):#x} bytes\n"
    templates = [_template(header, phase) for phase in range(header.subsamples)]
    context_bytes = 8 * header.slots
    offsets = np.append(np.arange(0, context_bytes, 4), np.arange(context_bytes, header.subsample_bytes, 8))
    numbers = np.empty((len(offsets), 2), np.uint64)
    for first, subsamples in stream.windows(header):
        for number, data in enumerate(subsamples.view(np.uint8).reshape(len(subsamples), -1), first):
            sample, phase = divmod(number, header.subsamples)
            if not phase:
                yield f".  Sample {sample}\n"
            numbers[:, 0] = header.positions(np.array(sample)) + phase * header.subsample_bytes + offsets
            numbers[:, 1] = np.append(data[:context_bytes].view("<u4"), data[context_bytes:].view("<u8"))
            yield templates[phase] % tuple(numbers.ravel().tolist())


def _header_lines(header: StreamHeader, data: bytes) -> list[str]:
    return [
        f". ... Header: size {header.size:#x} bytes",
        *(f".  {at:08x}:  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16)),
        f".  Auxtrace buffer max size: {header.chunk_bytes:#x}",
        f".  Number of PMU counters in parallel: {header.counters}",
        f".  Number of monitored CPUs: {header.slots}",
        f".  Compatible mode: {'yes' if header.compatible else 'no'}",
        f".  Subsample size: {header.subsample_bytes:#x}",
        f".  Number of subsamples per sample: {header.subsamples}",
        f".  Number of events: {len(header.events)}",
        *(f".  Event {index:3}: {id:#06x}" for index, id in enumerate(header.events)),
    ]


def _template(header: StreamHeader, phase: int) -> str:
    """One subsample's lines, with a place for each word's offset and value."""
    ids = header.events[phase * header.counters : (phase + 1) * header.counters]
    rows = [f"%08x            PMCID{number}SR" for number in (0, 1)]
    rows += [f"%016x    Event {id:04x}" for id in ids] + ["%016x    Cycle count"] * (not header.compatible)
    lines = (f".    %08x:  {row} CPU {slot}\n" for row in rows for slot in header.slot_order)
    return f".    Subsample {phase}\n" + "".join(lines)
