"""What `report --dump` prints: a file's raw layout."""

from collections.abc import Iterator

from pmuscope.errors import FormatError
from pmuscope.files import Path
from pmuscope.formats import pmcu
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.names import event_name
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.pmcu_dump import dump_stream


def dump(path: Path, format: str | None) -> Iterator[str]:
    """The text for a raw PMCU stream, or for a perf.data file and the streams in it."""
    if format == "pmcu":
        yield from dump_stream(pmcu.raw_stream(path))
        return
    try:
        file = PerfData(path)
    except FormatError as error:
        raise FormatError(f"{error} --dump takes perf.data, or a raw stream with --format pmcu.") from None
    with file:
        aux = read_aux(file)
    for event in file.header.events:
        attr = event.attr
        name = ascii(event_name(event, file.header))  # control characters must not reach the terminal
        yield f"Event {name}: type {attr.type}, config {attr.config:#x}, sample_type {attr.sample_type:#x}\n"
    for kind, count in sorted(file.record_counts.items()):
        yield f"{perf.RECORD_NAMES.get(kind, f'type {kind}'):>20} records: {count:,}\n"
    yield from (f"{problem}\n" for problem in file.problems)
    for stream in pmcu.streams_in(file, aux):
        yield from dump_stream(stream)
