"""Opening any file that holds counts."""

import importlib
import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pmuscope.durations import parse_duration
from pmuscope.errors import FormatError, PmuscopeError, suggestion
from pmuscope.files import Path
from pmuscope.recording.layout import Source
from pmuscope.recording.naming import files_named, main_file
from pmuscope.run import Run
lazy from pmuscope.recording.merged import Merged

_HEAD_BYTES = 4096


class Format(NamedTuple):
    opener: str  # "module:callable", imported on use; it takes the path and returns a Source
    recognises: Callable[[bytes], bool] | None  # from a file's first bytes; None if it must be named
    takes_slice: bool = False  # the opener also takes slice_ns, which is None unless the user gave it


def is_recording(head: bytes) -> bool:
    return head.startswith(b"\xff\xff\xff\xff")


def is_perf_stat(head: bytes) -> bool:
    run_time_and_share = rb"(\D{1,8})\d+\1(\d\d?[.,]\d\d?|100([.,]00?)?)(\1|\W*$)"
    marks = rb'"counter-value"|^# started on|Performance counter stats|' + run_time_and_share
    return b"\0" not in head and bool(re.search(marks, head, re.MULTILINE))


# The first that recognises a file opens it.
FORMATS = {
    "pmu": Format("pmuscope.recording.file:Recording", is_recording),
    "perf-data": Format(
        "pmuscope.formats.perfdata.source:open_perf_data",
        lambda head: head.startswith((b"PERFILE2", b"2ELIFREP", b"PERFFILE")),
    ),
    "pmcu": Format("pmuscope.formats.pmcu:open_raw", None, takes_slice=True),
    "oa": Format(  # i915's version record, or xe's
        "pmuscope.gpu.intel.recording:OaRecording",
        lambda head: head.startswith((b"\0\0\1\0\0\0\x10\0", b"\4\0\0\0\0\0\x10\0")),
    ),
    "perf-stat": Format("pmuscope.formats.perf_stat:PerfStatFile", is_perf_stat),
}


def load(path: Path | Iterable[Path], format: str | None = None, *, slice: str | float | None = None) -> Run:
    """Open a recording, or another program's file. `format` names a raw stream, and `slice` gives its period.

    Several files, as a list or a glob, load as one run on wall-clock time, with the keys `host` and `file`.
    """
    names = [path] if isinstance(path, str | os.PathLike) else path
    paths = {os.path.realpath(one): one for name in names for one in files_named(os.fspath(name))}
    sources = {one: _open(one, format, slice) for one in paths.values()}
    if not sources:
        raise PmuscopeError("There is nothing to load: the list of files is empty.")
    if len(sources) == 1:
        return Run(*sources.values())
    return Run(Merged(sources))


def _open(path: str, format: str | None, slice: str | float | None) -> Source:
    with open(main_file(path), "rb") as file:
        if not file.seekable():
            raise FormatError(f"{path} is a pipe, and pmuscope reads a file more than once. Save it first.")
        head = file.read(_HEAD_BYTES)
    if not head:
        raise FormatError(f"{path} is empty.")
    if format is None:
        format = next(
            (name for name, entry in FORMATS.items() if entry.recognises and entry.recognises(head)), None
        )
        if format is None:
            raise FormatError(
                f"{path} is in no format that pmuscope recognises. Name one with --format: {', '.join(FORMATS)}."
            )
    if format not in FORMATS:
        raise PmuscopeError(
            f"Unknown format {format!r}.{suggestion(format, FORMATS)} The formats are {', '.join(FORMATS)}."
        )
    if slice is not None and not FORMATS[format].takes_slice:
        raise PmuscopeError(
            f"{path} has its own times, and --slice is only for a raw stream. For a timeline, use -I."
        )
    module, _, name = FORMATS[format].opener.partition(":")
    options = (
        {"slice_ns": None if slice is None else parse_duration(slice)} if FORMATS[format].takes_slice else {}
    )
    source: Source = getattr(importlib.import_module(module), name)(path, **options)
    return source
